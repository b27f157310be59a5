"""Writing a non-centred model's statements: once for all targets, and then Python's wording."""

import abc
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from torchbounds.export.noncentered import NonCentered
from torchbounds.export.parts import LATENT_SCALES, Part
from torchbounds.export.regression import Noise
from torchbounds.export.source import Law, Source, indented

Shape = Sequence[int | str]

WIDENING = """\
# `free` is theta if the task falls back. If not, it is theta with the thin directions widened,
# so that NUTS can pass between the two. The distribution of theta is exactly the mixture."""
SWITCHING = """\
# The task falls back if choice > 0. NUTS may count a crossing that it rejects as a divergence."""


class Weights(NamedTuple):
    """The code for a task's θ. Where `free` is given, θ is that instead if the task falls back."""

    fitted: str
    free: str | None = None


class Writer(abc.ABC):
    """The model, in terms of the few kinds of statement that differ between languages.

    `tasks` is the code for their number, or None for one task. With several, the statements use
    `counts` and `nodes`: for each level above the tasks, its number of nodes and each task's node.
    """

    def __init__(self, source: Source, tasks: str | None = None) -> None:
        self.source, self.dialect, self.tasks = source, source.dialect, tasks

    @abc.abstractmethod
    def draw(self, name: str, law: Law, size: int | None, level: int | None = None) -> str:
        """Add a random vector (or number) for each task, or for each node of a level.

        This gives the code for a task's own value, as `let` does.
        """

    @abc.abstractmethod
    def let(self, name: str, value: str, size: int | None = None) -> str:
        """Add a variable that holds a vector (or number) for each task."""

    @abc.abstractmethod
    def comment(self, text: str) -> None: ...

    @abc.abstractmethod
    def add_log_ratio(self, form: NonCentered, weight: str, log_ratio: str) -> None:
        """Sum in each outermost group: ln p(free | it falls back) − ln p(free | it does not)."""

    @abc.abstractmethod
    def sum_out_fallback(self) -> None:
        """Add the factor that makes the density so far the mixture's."""

    @abc.abstractmethod
    def let_noise(self, value: str) -> str: ...

    def mean(self, loc: np.ndarray) -> str:
        return self.source.constant("loc", loc)

    def standard(self, family: str) -> Law:
        return self.source.unit(Part(family, (1,), {}))

    def weights(self, form: NonCentered) -> Weights:
        """Add the statements that draw θ = loc + Σ steps + basis · (scale ∘ unit)."""
        constant, dialect = self.source.constant, self.dialect
        center = self._center(form)
        basis = None if form.basis is None else constant("basis", form.basis)
        spread, law = self._spread_and_law(form)
        unit = self.draw("unit", law, form.unit.size)

        def theta(scales: list[str]) -> str:
            scaled = dialect.times.join([*scales, unit])
            if basis:
                vector = f"({scaled})" if scales else unit
                scaled = dialect.matrix_times.format(matrix=basis, vector=vector)
            return " + ".join([*center, scaled])

        if form.fallback is None:
            return Weights(theta(spread))
        width = dialect.times.join(spread)
        if form.is_widened:
            self.comment(WIDENING)
        if form.unit.is_latent:
            least = constant("least", form.fallback.least)
            width = self.let("stretched", dialect.hypot.format(width, least), form.unit.size)
        elif form.is_widened:
            width = constant("width", form.width)
        free = self.let("free", theta([width]), form.size)
        self._compare_components(form, free, width, law, unit)
        if form.is_widened:
            return Weights(theta(spread), free)
        self.sum_out_fallback()
        return Weights(free)

    def noise(self, noise: Noise) -> str:
        """Add any statements that draw each task's noise, and give its code."""
        if not noise.spread:
            return self.source.constant("noise", noise.median)
        median = self.source.constant("median_noise", noise.median)
        spread = self.source.constant("noise_spread", noise.spread)
        z = self.draw("unit_noise", self.standard("gaussian"), None)
        return self.let_noise(f"{median} * {self.dialect.math}exp({spread} * {z})")

    def _center(self, form: NonCentered) -> list[str]:
        """The terms of loc + Σ steps."""
        terms = [self.mean(form.loc)] if form.loc.any() else []
        for factor, level in form.steps:
            name, is_matrix = "factor" if level is None else f"level{level + 1}", factor.ndim == 2
            size = factor.shape[1] if is_matrix else form.size
            z = self.draw(f"unit_{name}", self.standard("gaussian"), size, level)
            name = self.source.constant(name, factor)
            product = self.dialect.matrix_times.format(matrix=name, vector=z)
            terms.append(product if is_matrix else self.dialect.times.join([name, z]))
        return [self.let("center", " + ".join(terms), form.size)] if form.steps else terms

    def _spread_and_law(self, form: NonCentered) -> tuple[list[str], Law]:
        """The factors of the scale, and the distribution of what they multiply."""
        unit = form.unit
        spread = [self.source.constant("scale", form.scale)] if form.is_scaled else []
        if not unit.is_latent:
            return spread, self.source.unit(unit)
        name, family = LATENT_SCALES[unit.family]
        latent = self.source.unit(Part(family, unit.shape, unit.values))
        return [*spread, self.draw(name, latent, unit.size)], self.standard("gaussian")

    def _compare_components(
        self, form: NonCentered, free: str, width: str, law: Law, unit: str
    ) -> None:
        assert form.fallback is not None
        constant, dialect = self.source.constant, self.dialect
        weight = constant("fallback", form.fallback.weight)
        offset = f"({free} - {constant('fallback_loc', form.fallback.loc)})"
        whitening = constant("whitening", form.fallback.whitening)
        volume = constant("log_volume", form.fallback.log_volume)
        whitened = dialect.matrix_times.format(matrix=whitening, vector=offset)
        distance = self.let("distance", dialect.squared_norm.format(whitened))
        own = self.source.log_prob(law, unit)
        if not (law.is_joint or dialect.sums_log_densities):
            own = dialect.total.format(own)
        log_width = dialect.total.format(f"{dialect.math}log({width})")
        self.add_log_ratio(form, weight, f"{volume} + {log_width} - {distance} / 2 - {own}")


class PythonWriter(Writer):
    """Collects the `lines` of a PyMC, Pyro or NumPyro model. Variables hold all tasks at once."""

    def __init__(self, source: Source, tasks: str | None = None) -> None:
        super().__init__(source, tasks)
        self.lines: list[str] = []
        self.nodes = "nodes"

    @abc.abstractmethod
    def sample(self, name: str, law: Law, shape: Shape) -> str:
        """The code that draws a named variable."""

    @abc.abstractmethod
    def factor(self, name: str, value: str) -> None:
        """Add a term to the log density."""

    @abc.abstractmethod
    def record(self, name: str, value: str) -> str:
        """The code that keeps a value among the sampler's results."""

    @abc.abstractmethod
    def choose_component(self, form: NonCentered, groups: Shape) -> None:
        """Define `falls_back` for each outermost group, from `fitted`, `free` and `log_ratio`."""

    @property
    def batch(self) -> Shape:
        return [self.tasks] if self.tasks else []

    def body(self, depth: int = 1) -> str:
        return indented(self.lines, "    " * depth)

    def draw(self, name: str, law: Law, size: int | None, level: int | None = None) -> str:
        batch = self.batch if level is None else [f"counts[{level}]"]
        self.let(name, self.sample(name, law, batch if size is None else [*batch, size]))
        return name if level is None else f"{name}[{self.nodes}[{level}]]"

    def let(self, name: str, value: str, size: int | None = None) -> str:
        self.lines.append(f"{name} = {value}")
        return name

    def comment(self, text: str) -> None:
        self.lines.append(text)

    def let_noise(self, value: str) -> str:
        return self.record("task_noise", value)

    def add_log_ratio(self, form: NonCentered, weight: str, log_ratio: str) -> None:
        self.let("log_ratio", log_ratio)
        if form.depth:
            by_group = {"values": "log_ratio", "count": "counts[0]", "groups": "nodes[0]"}
            self.let("log_ratio", self.dialect.sum_by_group.format(**by_group))

    def sum_out_fallback(self) -> None:
        self.factor("with_fallback", f"{self.log_either()}.sum()")

    def log_either(self) -> str:
        """What summing over the two components adds to the fitted one's log density."""
        math = self.dialect.math
        return f"{math}logaddexp({math}log(1 - fallback), {math}log(fallback) + log_ratio)"

    def theta(self, form: NonCentered) -> str:
        """Add the statements that draw θ, and give the code that records it."""
        if form.nodes is not None:
            self.tasks = str(form.nodes.shape[1])
            self.nodes = self.source.constant("nodes", form.nodes)
            self.source.derived("counts", str((form.nodes.max(1) + 1).tolist()))
        value, free = self.weights(form)
        if free:
            self.let("fitted", value)
            self.choose_component(form, ["counts[0]"] if form.depth else self.batch)
            index = "[nodes[0], None]" if form.depth else "[..., None]"
            value = f"{self.dialect.math}where(falls_back{index}, free, fitted)"
        return self.record("theta", value)


def shape_text(shape: Shape) -> str:
    return f"({shape[0]},)" if len(shape) == 1 else f"({', '.join(map(str, shape))})"
