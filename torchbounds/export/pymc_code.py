"""PyMC: a model that holds the variable `theta`, to which the user adds a likelihood."""

from typing import NamedTuple

from torchbounds.export.noncentered import NonCentered
from torchbounds.export.parts import Part, as_dense, gaussian_components, per_weight, with_density
from torchbounds.export.pymc_model import PyMC, declare
from torchbounds.export.regression import Noise
from torchbounds.export.source import Source, task_factor


class _Law(NamedTuple):
    kind: str
    arguments: str
    transposed: bool = False  # whether it is of (features, tasks)

    def named(self, name: str) -> str:
        return f'pm.{self.kind}("{name}", {self.arguments})'

    def unnamed(self) -> str:
        return f"pm.{self.kind}.dist({self.arguments})"


def for_pymc(part: Part, form: NonCentered | None, noise: Noise | None) -> str:
    source = Source(declare)
    model = PyMC(source)
    if form:
        model.let("prior", model.record("theta", model.theta(form)))
    else:
        model.lines += _centered(with_density(part), source)
    if noise and (level := model.noise(noise)) != "noise":
        model.let("noise", level)
    model.lines.append("# Add the likelihood here.")
    block = f"\nwith pm.Model() as model:\n{model.body()}"
    return source.python("import numpy as np\nimport pymc as pm", block)


def _centered(part: Part, source: Source) -> list[str]:
    if part.family == "mixture" and not gaussian_components(part):
        # pm.Mixture would let each weight of a univariate component choose for itself.
        return [
            f'prior = pm.Flat("theta", shape={part.shape})',
            "# All the weights come from one component. A Potential is seen by pm.sample,",
            "# but not by prior predictive sampling.",
            f'pm.Potential("theta_density", {_log_density(part, source)})',
        ]
    law = _law(part, source)
    if law.transposed:
        return [
            f"by_feature = {law.named('by_feature')}",
            'prior = pm.Deterministic("theta", by_feature.T)',
        ]
    return [f"prior = {law.named('theta')}"]


def _log_density(part: Part, source: Source) -> str:
    if part.family != "mixture":
        law = _law(part, source)
        name = source.derived("part", law.unnamed())
        return f"pm.logp({name}, prior{'.T' * law.transposed}).sum()"
    terms = ", ".join(_log_density(component, source) for component in part.components)
    weights = source.constant("weights", part.values["weights"])
    return f"pm.math.logsumexp(np.log({weights}) + pm.math.stack([{terms}]))"


def _law(part: Part, source: Source) -> _Law:
    def value(name: str) -> str:
        return source.constant(name, part.values[name])

    def full(name: str) -> str:
        return value(name) if part.values[name].ndim else f"np.full({part.shape}, {value(name)})"

    match part.family:
        case "gaussian":
            return _Law("Normal", f"mu={value('loc')}, sigma={value('scale')}, shape={part.size}")
        case "laplace":
            return _Law("Laplace", f"mu={value('loc')}, b={value('scale')}, shape={part.size}")
        case "student-t":
            source.lines.append("# One multivariate t. Its scale matrix is scale**2 * I.")
            matrix = f"np.diag({full('scale')} ** 2)"
            return _Law("MvStudentT", f"nu={value('df')}, mu={full('loc')}, scale={matrix}")
        case "multivariate-gaussian":
            return _Law("MvNormal", f"mu={full('loc')}, chol={value('scale_tril')}")
        case "low-rank-gaussian":
            return _law(as_dense(part), source)
        case "scale-mixture":
            weights, scales = (
                source.constant(x, per_weight(part, x)) for x in ("weights", "scales")
            )
            return _Law("NormalMixture", f"w={weights}, mu=0, sigma={scales}, shape={part.size}")
        case "hierarchical":
            factor = task_factor(source, part.values, "np")
            if part.values["scales"].ndim > 1:
                return _Law("MvNormal", f"mu={full('loc')}.T, chol={factor}", transposed=True)
            columns = f"colcov=np.eye({part.shape[1]})"
            return _Law("MatrixNormal", f"mu={full('loc')}, rowchol={factor}, {columns}")
        case "mixture" if stacked := gaussian_components(part):
            locs, factors = map(source.constant, ("locs", "scale_trils"), stacked)
            each = f"[pm.MvNormal.dist(mu, chol=chol) for mu, chol in zip({locs}, {factors})]"
            return _Law(
                "Mixture", f"w={value('weights')}, comp_dists={source.derived('components', each)}"
            )
    raise part.unknown()
