"""PyMC: a prior's variable `theta`, to which the user adds a likelihood, or a table's model."""

import numpy as np

from torchbounds.export import table_code
from torchbounds.export.dialects import PYMC
from torchbounds.export.noncentered import NonCentered
from torchbounds.export.parts import Part
from torchbounds.export.regression import Noise, Regression
from torchbounds.export.source import Law, Source, indented
from torchbounds.export.writer import WIDENING, PythonWriter, Shape, Weights, shape_text


def _variable(name: str, law: Law, *keywords: str) -> str:
    arguments = filter(None, [f'"{name}"', law.arguments, *keywords])
    return f"pm.{law.name}({', '.join(arguments)})"


class PyMCWriter(PythonWriter):
    def sample(self, name: str, law: Law, shape: Shape) -> str:
        return _variable(name, law, f"shape={shape_text(shape)}" if shape else "")

    def factor(self, name: str, value: str) -> None:
        self.lines.append(f'pm.Potential("{name}", {value})')

    def record(self, name: str, value: str) -> str:
        return f'pm.Deterministic("{name}", {value})'

    def choose_component(self, form: NonCentered, groups: Shape) -> None:
        self.let("falls_back", self._falls_back(groups))
        self.factor("with_fallback", "(falls_back * log_ratio).sum()")

    def _falls_back(self, groups: Shape) -> str:
        return self.sample("falls_back", Law("Bernoulli(p=fallback)"), groups)

    def weights(self, form: NonCentered) -> Weights:
        """Two Gaussians need no Potential, so prior predictive draws see the fallback too."""
        is_gaussian = form.unit.family == "gaussian" and form.unit.size == form.size
        if not (form.fallback and is_gaussian) or form.steps:
            return super().weights(form)
        assert form.basis is not None
        constant, size = self.source.constant, form.size
        for name in ("loc", "basis", "scale"):
            constant(name, getattr(form, name))
        constant("fallback", form.fallback.weight)
        self.comment("# Along the basis, the fallback has variance 1 around fallback_loc.")
        constant("fallback_loc", np.linalg.solve(form.basis, form.fallback.loc - form.loc))
        fitted = "loc + (scale * unit) @ basis.T"
        if not form.is_widened:
            self.let("fitted", f"pm.MvNormal.dist(np.zeros({size}), np.eye({size}))")
            self.let("wide", "pm.MvNormal.dist(fallback_loc / scale, np.diag(scale**-2))")
            self.draw("unit", Law("Mixture([1 - fallback, fallback], [fitted, wide])"), size)
            return Weights(fitted)
        constant("width", form.width)
        self.comment(WIDENING)
        self.let("falls_back", self._falls_back(self.batch) + "[..., None]")
        self.let("unit_loc", "pm.math.where(falls_back, fallback_loc / width, 0)")
        self.let("unit_scale", "pm.math.where(falls_back, 1 / width, 1)")
        self.draw("unit", Law("Normal(unit_loc, unit_scale)"), size)
        self.let("free", "loc + (width * unit) @ basis.T")
        return Weights(f"pm.math.where(falls_back, free, {fitted})")


class _WriterWithDims(PyMCWriter):
    def record(self, name: str, value: str) -> str:
        dims = '("task", "weight")' if name == "theta" else '"task"'
        return super().record(name, f"{value}, dims={dims}")


def for_pymc(part: Part, form: NonCentered | None, noise: Noise | None) -> str:
    source = Source(PYMC)
    model = PyMCWriter(source)
    if form:
        model.let("prior", model.theta(form))
    elif part.family == "mixture" and not source.has_law_for(part):
        model.let("prior", f'pm.Flat("theta", shape={part.shape})')
        model.comment("# All the weights come from one component. pm.sample sees a Potential,")
        model.comment("# but prior predictive sampling does not.")
        model.factor("theta_density", source.log_density(part, "prior"))
    elif (law := source.prior(part)).is_transposed:
        model.let("by_feature", _variable("by_feature", law))
        model.let("prior", model.record("theta", "by_feature.T"))
    else:
        model.let("prior", _variable("theta", law))
    if noise and (level := model.noise(noise)) != "noise":
        model.let("noise", level)
    model.comment("# Add the likelihood here.")
    return source.python(PYMC.imports, f"\nwith pm.Model() as model:\n{model.body()}")


def pymc_model(regression: Regression) -> str:
    source = Source(PYMC)
    model = _WriterWithDims(source, "tasks")
    law = table_code.outcome(regression, model)
    model.let("theta", model.theta(regression.prior))
    if regression.is_tempered:
        model.factor("y", f"weight * {source.log_prob(law('theta'), 'y')}")
    else:
        model.lines.append(_variable("y", law("theta"), "observed=y"))
    source.define(*table_code.reader(regression))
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
