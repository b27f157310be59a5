"""PyMC's words for a model's statements, and the whole model of a table."""

import numpy as np

from torchbounds.export import table_code
from torchbounds.export.noncentered import NonCentered
from torchbounds.export.parts import Part, per_weight
from torchbounds.export.python_model import WIDENING, Shape, Statements, shape_text
from torchbounds.export.regression import Regression
from torchbounds.export.source import Source, indented, numpy_array

_LAWS = {
    "gaussian": "Normal()",
    "laplace": "Laplace(mu=0, b=1)",
    "half-cauchy": "HalfCauchy(beta=1)",
    "bernoulli": "Bernoulli(p={})",
    "linear": "Normal(mu={}, sigma={})",
    "logistic": "Bernoulli(logit_p={})",
    "binomial": "Binomial(n=trials, logit_p={})",
    "poisson": "Poisson(mu={})",
    "softmax": "Categorical(logit_p={})",
}


def declare(name: str, value: np.ndarray) -> str:
    # PyTensor would narrow a plain float such as 3.5 to float32, and compute in that.
    return (
        numpy_array("np")(name, value) if value.ndim else f"{name} = np.float64({value.item()!r})"
    )


class PyMC(Statements):
    """A law is written as its class and keywords, which is neither a variable nor a `dist` yet."""

    math = "pm.math"
    summed = "pm.math.zeros({count})[{groups}].inc({values})"

    def law(self, family: str, *arguments: str) -> str:
        return _LAWS[family].format(*arguments)

    def unit_law(self, unit: Part) -> str:
        constant = self.source.constant
        if unit.family == "student-t":
            df, size = constant("df", unit.values["df"]), unit.size
            return f"MvStudentT(nu={df}, mu=np.zeros({size}), scale=np.eye({size}))"
        weights, scales = (
            constant(f"unit_{x}", per_weight(unit, x)) for x in ("weights", "scales")
        )
        return f"NormalMixture(w={weights}, mu=0, sigma={scales})"

    def variable(self, name: str, law: str, *keywords: str) -> str:
        kind, _, own = law[:-1].partition("(")
        arguments = filter(None, [f'"{name}"', own, *keywords])
        return f"pm.{kind}({', '.join(arguments)})"

    def sample(self, name: str, law: str, shape: Shape) -> str:
        return self.variable(name, law, f"shape={shape_text(shape)}" if shape else "")

    def theta(self, form: NonCentered, many: bool = False) -> str:
        """Two Gaussians need no Potential, so prior predictive draws see the fallback too."""
        if not (form.fallback and form.unit.family == "gaussian") or form.steps:
            return super().theta(form, many)
        assert form.basis is not None
        constant, batch, size = self.source.constant, ["tasks"] * many, form.size
        for name in ("loc", "basis", "scale"):
            constant(name, getattr(form, name))
        constant("fallback", np.array(form.fallback.weight))
        moved = np.linalg.solve(form.basis, form.fallback.loc - form.loc)
        self.lines.append("# Along the basis, the fallback has variance 1 around fallback_loc.")
        constant("fallback_loc", moved)
        if not form.is_widened:
            self.let("fitted", f"pm.MvNormal.dist(np.zeros({size}), np.eye({size}))")
            self.let("wide", "pm.MvNormal.dist(fallback_loc / scale, np.diag(scale**-2))")
            self.draw("unit", "Mixture([1 - fallback, fallback], [fitted, wide])", [*batch, size])
            return "loc + (scale * unit) @ basis.T"
        constant("width", form.width)
        self.lines.append(WIDENING)
        self.let("falls_back", self._falls_back(batch) + "[..., None]")
        self.let("unit_loc", "pm.math.where(falls_back, fallback_loc / width, 0)")
        self.let("unit_scale", "pm.math.where(falls_back, 1 / width, 1)")
        self.draw("unit", "Normal(unit_loc, unit_scale)", [*batch, size])
        self.let("free", "loc + (width * unit) @ basis.T")
        return "pm.math.where(falls_back, free, loc + (scale * unit) @ basis.T)"

    def _falls_back(self, batch: Shape) -> str:
        return self.sample("falls_back", self.law("bernoulli", "fallback"), batch)

    def falls_back(self, form: NonCentered, batch: Shape) -> None:
        self.let("falls_back", self._falls_back(batch))
        self.lines.append(self.factor("with_fallback", "(falls_back * log_ratio).sum()"))

    def log_prob(self, law: str, value: str) -> str:
        return f"pm.logp(pm.{law.replace('(', '.dist(', 1)}, {value})"

    def factor(self, name: str, value: str) -> str:
        return f'pm.Potential("{name}", {value})'

    def record(self, name: str, value: str) -> str:
        return f'pm.Deterministic("{name}", {value})'


class _Labelled(PyMC):
    def record(self, name: str, value: str) -> str:
        dims = '("task", "weight")' if name == "theta" else '"task"'
        return super().record(name, f"{value}, dims={dims}")


def pymc_model(regression: Regression) -> str:
    source = Source(declare)
    model = _Labelled(source)
    law = table_code.outcome(regression, model)
    model.let("theta", model.record("theta", model.theta(regression.prior, many=True)))
    if regression.is_tempered:
        model.lines.append(model.factor("y", f"weight * {model.log_prob(law('theta'), 'y')}"))
    else:
        model.lines.append(model.variable("y", law("theta"), "observed=y"))
    source.definitions += table_code.reader(regression)
    lines = [
        '"""The model of a DataFrame\'s rows: pm.sample(model=regression(table))."""',
        *table_code.opening(regression),
        f"names = {regression.encoding.weight_names!r}",
        'with pm.Model(coords={"task": rows.names, "weight": names}) as model:',
        model.body(),
        "return model",
    ]
    return source.python(
        f"{table_code.IMPORTS}\nimport pymc as pm",
        f"def regression(table):\n{indented(lines, '    ')}",
    )
