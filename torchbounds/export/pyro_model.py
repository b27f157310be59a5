"""Pyro and NumPyro, whose models are written alike, and torch.distributions, which Pyro extends."""

from collections.abc import Callable

from torchbounds.export import table_code
from torchbounds.export.dialects import TORCH
from torchbounds.export.noncentered import SWITCH_MODE, NonCentered
from torchbounds.export.parts import Part
from torchbounds.export.regression import Noise, Regression
from torchbounds.export.source import Dialect, Law, Source, indented
from torchbounds.export.writer import SWITCHING, PythonWriter, Shape, shape_text


class PyroWriter(PythonWriter):
    log_likelihood: Callable[[str], str] | None = None  # each row's, given the name of the weights

    def sample(self, name: str, law: Law, shape: Shape) -> str:
        shape = shape[:-1] if law.is_joint else shape
        whole = f".expand({shape_text(shape)}).to_event({len(shape)})" if shape else ""
        return f'{self.dialect.module}.sample("{name}", {law.code}{whole})'

    def factor(self, name: str, value: str) -> None:
        self.lines.append(f'{self.dialect.module}.factor("{name}", {value})')

    def record(self, name: str, value: str) -> str:
        return f'{self.dialect.module}.deterministic("{name}", {value})'

    def choose_component(self, form: NonCentered, groups: Shape) -> None:
        if self.log_likelihood:
            return self._sum_out_with_rows(form, groups, self.log_likelihood)
        math, mode = self.dialect.math, SWITCH_MODE
        self.comment(SWITCHING)
        self.let("choice", self.sample("choice", self.standard("gaussian"), groups))
        self.let("falls_back", "choice > 0")
        self.let("modes", f"{math}logaddexp({mode} * choice, -{mode} * choice) - {mode}**2 / 2")
        either = f"{math}log(fallback) + log_ratio, {math}log(1 - fallback)"
        self.let("chosen", f"{math}where(falls_back, {either})")
        self.factor("with_fallback", "modes + chosen")

    def _sum_out_with_rows(
        self, form: NonCentered, groups: Shape, log_likelihood: Callable[[str], str]
    ) -> None:
        self.let("as_fitted", log_likelihood("fitted"))
        self.let("gain", f"{log_likelihood('free')} - as_fitted")
        of_row = "nodes[0][task]" if form.depth else "task"
        total = self.dialect.sum_by_group.format(values="gain", count=groups[0], groups=of_row)
        self.let("log_ratio", f"log_ratio + {total}")
        self.let("either", self.log_either())
        self.factor("y", "as_fitted.sum() + either.sum()")
        self.comment("# The component is summed out above. This only records a draw of it.")
        self.let("choice", self.sample("choice", self.standard("uniform"), groups))
        self.let("falls_back", f"choice > (1 - fallback) * {self.dialect.math}exp(-either)")


def for_torch(part: Part, noise: Noise | None) -> str:
    source = Source(TORCH)
    lines = [f"prior = {source.prior(part).code}"]
    if noise and noise.spread:
        median = source.constant("median_noise", noise.median)
        spread = source.constant("noise_spread", noise.spread)
        lines.append(f"noise_prior = dist.LogNormal({median}.log(), {spread})")
    elif noise:
        source.constant("noise", noise.median)
    return source.python(TORCH.imports, "\n".join(lines))


def for_pyro(dialect: Dialect, part: Part, form: NonCentered | None, noise: Noise | None) -> str:
    """`prior` is a distribution or, if the prior has no density, the function that draws θ."""
    source, functions = Source(dialect), []
    if has_law := part.has_density or not form:
        usage = "sample_theta()" if form else f'{dialect.module}.sample("theta", prior)'
        law = source.prior(part)
        source.lines += [f"prior = {law.code}", f"# In a model: theta = {usage}"]
    if form:
        model = PyroWriter(source)
        model.lines.append(f"return {model.theta(form)}")
        name, remark = "prior", "In a model: theta = prior()."
        if has_law:
            name = "sample_theta"
            remark = "The same prior, non-centred, which NUTS can sample where a spread is near 0."
        if form.unit.family == "spike-and-slab":
            remark += " `kept` is discrete, so NUTS alone cannot sample it."
        if form.fallback:
            remark += "\n\n    It is for inference: plain draws ignore the fallback's factor.\n    "
        functions.append(f'def {name}():\n    """{remark}"""\n{model.body()}')
    if noise:
        model = PyroWriter(source)
        model.lines.append(f"return {model.noise(noise)}")
        functions.append(f'def sample_noise():\n    """The task\'s noise."""\n{model.body()}')
    return source.python(dialect.imports, "\n\n\n".join(functions)).rstrip()


def pyro_model(dialect: Dialect, regression: Regression) -> str:
    source = Source(dialect)
    model = PyroWriter(source, "tasks")
    law = table_code.outcome(regression, model)
    weighted = "weight * " if regression.is_tempered else ""
    model.log_likelihood = lambda theta: weighted + source.log_prob(law(theta), "y")
    model.let("theta", model.theta(regression.prior))
    if not regression.prior.is_widened:  # If it is, the rows were needed to choose the component.
        if weighted:
            model.factor("y", f"({model.log_likelihood('theta')}).sum()")
        else:
            observed = f"{law('theta').code}.to_event(1), obs=y"
            model.lines.append(f'{dialect.module}.sample("y", {observed})')
    source.define(*table_code.reader(regression))
    lines = [
        '"""The model of a DataFrame\'s rows: give it to NUTS."""',
        *table_code.opening(regression, dialect.from_numpy),
    ]
    return source.python(
        f"{table_code.IMPORTS}\n{dialect.imports}",
        f"def regression(table):\n{indented(lines, '    ')}\n\n"
        f"    def model():\n{model.body(2)}\n\n    return model",
    )
