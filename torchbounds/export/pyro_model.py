"""Pyro's and NumPyro's models, which are written alike."""

from collections.abc import Callable
from typing import ClassVar

import numpy as np

from torchbounds.export import table_code
from torchbounds.export.noncentered import SWITCH_MODE, NonCentered
from torchbounds.export.parts import Part, per_weight
from torchbounds.export.python_model import SWITCHING, Shape, Statements, shape_text
from torchbounds.export.regression import Noise, Regression
from torchbounds.export.source import Source, indented

_LAWS = {
    "gaussian": "Normal(zero, 1)",
    "laplace": "Laplace(zero, 1)",
    "half-cauchy": "HalfCauchy(zero + 1)",
    "uniform": "Uniform(zero, 1)",
    "bernoulli": "Bernoulli({})",
    "linear": "Normal({}, {})",
    "logistic": "Bernoulli(logits={})",
    "binomial": "Binomial(total_count=trials, logits={})",
    "poisson": "Poisson({})",
    "softmax": "Categorical(logits={})",
}


class PyroLike(Statements):
    module: ClassVar[str]
    imports: ClassVar[str]
    array: ClassVar[str]  # turns NumPy's array {} into the library's
    zeros: ClassVar[str]  # a vector of {} of them
    mixture: ClassVar[str] = "dist.MixtureSameFamily"
    vector_law: str | None = None  # the name of one whose draws are whole vectors
    log_likelihood: Callable[[str], str] | None = None  # each row's, under named weights

    def law(self, family: str, *arguments: str) -> str:
        if not arguments and "zero" not in self.source.names:
            self.source.constant("zero", np.zeros(()))  # It gives the draws their dtype.
        return "dist." + _LAWS[family].format(*arguments)

    def unit_law(self, unit: Part) -> str:
        constant = self.source.constant
        zeros = self.source.derived("zeros", self.zeros.format(unit.size))
        if unit.family == "student-t":
            df = constant("df", unit.values["df"])
            law = f"dist.MultivariateStudentT({df}, {zeros}, {self.math}.diag({zeros} + 1))"
        else:
            weights, scales = (
                f"{zeros}[:, None] + {constant(f'unit_{name}', per_weight(unit, name))}"
                for name in ("weights", "scales")
            )
            law = f"{self.mixture}(dist.Categorical({weights}), dist.Normal(0.0, {scales}))"
        name = self.source.derived("unit_law", law)
        self.vector_law = name if unit.family == "student-t" else None
        return name

    def sample(self, name: str, law: str, shape: Shape) -> str:
        shape = shape[:-1] if law == self.vector_law else shape
        whole = f".expand({shape_text(shape)}).to_event({len(shape)})" if shape else ""
        return f'{self.module}.sample("{name}", {law}{whole})'

    def falls_back(self, form: NonCentered, batch: Shape) -> None:
        if self.log_likelihood:
            self._sum_out(form, batch, self.log_likelihood)
            return
        self.lines.append(SWITCHING)
        self.draw("choice", self.law("gaussian"), batch)
        self.let("falls_back", "choice > 0")
        log, mode = f"{self.math}.log", SWITCH_MODE
        self.let(
            "modes", f"{self.math}.logaddexp({mode} * choice, -{mode} * choice) - {mode}**2 / 2"
        )
        self.let(
            "chosen",
            f"{self.math}.where(falls_back, {log}(fallback) + log_ratio, {log}(1 - fallback))",
        )
        self.lines.append(self.factor("with_fallback", "modes + chosen"))

    def _sum_out(self, form: NonCentered, batch: Shape, of: Callable[[str], str]) -> None:
        self.let("as_fitted", of("fitted"))
        self.let("gain", f"{of('free')} - as_fitted")
        groups = "nodes[0][task]" if form.depth else "task"
        total = self.summed.format(values="gain", count=batch[0], groups=groups)
        self.let("log_ratio", f"log_ratio + {total}")
        self.let("either", self.either("log_ratio"))
        self.lines.append(self.factor("y", "as_fitted.sum() + either.sum()"))
        self.lines.append("# The component is summed out above. This only records a draw of it.")
        self.draw("choice", self.law("uniform"), batch)
        self.let("falls_back", f"choice > (1 - fallback) * {self.math}.exp(-either)")

    def log_prob(self, law: str, value: str) -> str:
        return f"{law}.log_prob({value})"

    def factor(self, name: str, value: str) -> str:
        return f'{self.module}.factor("{name}", {value})'

    def record(self, name: str, value: str) -> str:
        return f'{self.module}.deterministic("{name}", {value})'

    @classmethod
    def functions(
        cls, source: Source, law: str | None, form: NonCentered | None, noise: Noise | None
    ) -> str:
        """`prior` is the distribution `law`, or if there is none the function that draws θ."""
        texts = []
        if law:
            usage = f'theta = {cls.module}.sample("theta", prior)'
            usage = "theta = sample_theta()" if form else usage
            source.lines += [f"prior = {law}", f"# In a model: {usage}"]
        if form:
            model = cls(source)
            model.lines.append(f"return {model.record('theta', model.theta(form))}")
            remark = "The same prior, non-centred, which NUTS can sample where a spread is near 0."
            if not law:
                remark = "In a model: theta = prior()."
            if form.unit.family == "spike-and-slab":
                remark += " `kept` is discrete, so NUTS alone cannot sample it."
            if form.fallback:
                remark += (
                    "\n\n    It is for inference: plain draws ignore the fallback's factor.\n    "
                )
            name = "sample_theta" if law else "prior"
            texts.append(f'def {name}():\n    """{remark}"""\n{model.body()}')
        if noise:
            model = cls(source)
            model.lines.append(f"return {model.noise(noise)}")
            texts.append(f'def sample_noise():\n    """The task\'s noise."""\n{model.body()}')
        return source.python(cls.imports, "\n\n\n".join(texts)).rstrip()

    @classmethod
    def whole(cls, source: Source, regression: Regression) -> str:
        model = cls(source)
        law = table_code.outcome(regression, model)
        weighted = "weight * " * regression.is_tempered
        model.log_likelihood = lambda theta: weighted + model.log_prob(law(theta), "y")
        model.let("theta", model.record("theta", model.theta(regression.prior, many=True)))
        if weighted and not regression.prior.is_widened:
            model.lines.append(model.factor("y", f"({model.log_likelihood('theta')}).sum()"))
        elif not regression.prior.is_widened:
            model.lines.append(f'{cls.module}.sample("y", {law("theta")}.to_event(1), obs=y)')
        source.definitions += table_code.reader(regression)
        lines = [
            '"""The model of a DataFrame\'s rows: give it to NUTS."""',
            *table_code.opening(regression, cls.array),
        ]
        return source.python(
            f"{table_code.IMPORTS}\n{cls.imports}",
            f"def regression(table):\n{indented(lines, '    ')}\n\n"
            f"    def model():\n{model.body(2)}\n\n    return model",
        )
