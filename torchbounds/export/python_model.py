"""A non-centred prior and the noise as statements of a PyMC, Pyro or NumPyro model."""

import abc
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from torchbounds.export.noncentered import NonCentered
from torchbounds.export.parts import Part
from torchbounds.export.regression import Noise
from torchbounds.export.source import Source, indented

Shape = Sequence[int | str]

WIDENING = """\
# `free` is theta if the task falls back. If not, it is theta with the thin directions widened,
# so that NUTS can pass between the two. The distribution of theta is exactly the mixture."""
SWITCHING = """\
# The task falls back if choice > 0. NUTS may count a crossing that it rejects as a divergence."""


class Statements(abc.ABC):
    """Collects a model's lines. The libraries differ only in the words that subclasses give.

    With many tasks, the lines use `tasks`, their number, and for each level above them `counts`,
    its number of nodes, and `nodes`, each task's node.
    """

    math: ClassVar[str]  # the module with log, where and logaddexp
    summed: ClassVar[str]  # adds up {values} within each of {count} {groups}

    def __init__(self, source: Source) -> None:
        self.source, self.lines = source, list[str]()

    @abc.abstractmethod
    def law(self, family: str, *arguments: str) -> str:
        """A distribution. With no arguments, it is the family's standard one."""

    @abc.abstractmethod
    def unit_law(self, unit: Part) -> str:
        """The Student-t of scale 1, or the scale mixture."""

    @abc.abstractmethod
    def sample(self, name: str, law: str, shape: Shape) -> str: ...

    @abc.abstractmethod
    def log_prob(self, law: str, value: str) -> str: ...

    @abc.abstractmethod
    def factor(self, name: str, value: str) -> str: ...

    @abc.abstractmethod
    def falls_back(self, form: NonCentered, batch: Shape) -> None:
        """Defines `falls_back` for each group, from `fitted`, `free` and `log_ratio`."""

    @abc.abstractmethod
    def record(self, name: str, value: str) -> str: ...

    def let(self, name: str, value: str) -> str:
        self.lines.append(f"{name} = {value}")
        return name

    def draw(self, name: str, law: str, shape: Shape) -> str:
        return self.let(name, self.sample(name, law, shape))

    def body(self, depth: int = 1) -> str:
        return indented(self.lines, "    " * depth)

    def theta(self, form: NonCentered, many: bool = False) -> str:
        """Adds the lines that draw θ, and gives its expression."""
        constant, batch = self.source.constant, ["tasks"] * many
        nodes = "nodes"
        if form.nodes is not None:
            batch, nodes = [str(form.nodes.shape[1])], constant("nodes", form.nodes)
            self.source.derived("counts", str((form.nodes.max(1) + 1).tolist()))
        terms = [constant("loc", form.loc)] if form.loc.any() else []
        for factor, level in form.steps:
            name = "unit_factor" if level is None else f"unit_level{level + 1}"
            shape = batch if level is None else [f"counts[{level}]"]
            size = factor.shape[1] if factor.ndim == 2 else form.size
            z = self.draw(name, self.law("gaussian"), [*shape, size])
            matrix = constant(name.removeprefix("unit_"), factor)
            step = f"{z} @ {matrix}.T" if factor.ndim == 2 else f"{z} * {matrix}"
            terms.append(step if level is None else f"({step})[{nodes}[{level}]]")
        if form.steps:
            terms = [self.let("center", " + ".join(terms))]
        basis = None if form.basis is None else constant("basis", form.basis)

        def placed(spread: Sequence[str]) -> str:
            scaled = " * ".join([*spread, "unit"])
            if basis:
                scaled = f"({scaled}) @ {basis}.T" if spread else f"unit @ {basis}.T"
            return " + ".join([*terms, scaled])

        spread = self._spread(form, batch)
        family = form.unit.family
        law = self.law("laplace" if family == "laplace" else "gaussian")
        law = self.unit_law(form.unit) if family in ("student-t", "scale-mixture") else law
        self.draw("unit", law, [*batch, form.unit.size])
        if form.fallback is None:
            return placed(spread)
        width = " * ".join(spread)
        if form.is_widened:
            self.lines.append(WIDENING)
        if form.unit.is_latent:
            least = constant("least", form.fallback.least)
            width = self.let("stretched", f"(({width}) ** 2 + {least}**2) ** 0.5")
        elif form.is_widened:
            width = constant("width", form.width)
        self.let("free", placed([width]))
        self._log_ratio(form, law, width)
        if not form.is_widened:
            self.lines.append(self.factor("with_fallback", f"{self.either('log_ratio')}.sum()"))
            return "free"
        self.let("fitted", placed(spread))
        self.falls_back(form, ["counts[0]"] if form.depth else batch)
        index = "[nodes[0], None]" if form.depth else "[..., None]"
        return f"{self.math}.where(falls_back{index}, free, fitted)"

    def either(self, log_ratio: str) -> str:
        """What summing over the two components adds to the fitted one's log density."""
        log = f"{self.math}.log"
        return f"{self.math}.logaddexp({log}(1 - fallback), {log}(fallback) + {log_ratio})"

    def _spread(self, form: NonCentered, batch: Shape) -> list[str]:
        unit, shape = form.unit, [*batch, form.unit.size]
        spread = [self.source.constant("scale", form.scale)] if form.is_scaled else []
        if unit.family == "horseshoe":
            spread.append(self.draw("local", self.law("half-cauchy"), shape))
        elif unit.family == "spike-and-slab":
            spike = self.source.constant("spike", unit.values["spike"])
            spread.append(self.draw("kept", self.law("bernoulli", f"1 - {spike}"), shape))
        return spread

    def _log_ratio(self, form: NonCentered, law: str, width: str) -> None:
        """For each group, of the density of `free` if it falls back to that if it does not."""
        assert form.fallback is not None
        constant, log = self.source.constant, f"{self.math}.log"
        constant("fallback", np.array(form.fallback.weight))
        loc = constant("fallback_loc", form.fallback.loc)
        whitening = constant("whitening", form.fallback.whitening)
        volume = constant("log_volume", np.array(form.fallback.log_volume))
        self.let("distance", f"(((free - {loc}) @ {whitening}.T) ** 2).sum(-1)")
        self.let("own", self.log_prob(law, "unit") + ".sum(-1)" * (form.unit.family != "student-t"))
        self.let("log_ratio", f"{volume} + {log}({width}).sum(-1) - distance / 2 - own")
        if form.depth:
            total = self.summed.format(values="log_ratio", count="counts[0]", groups="nodes[0]")
            self.let("log_ratio", total)

    def noise(self, noise: Noise, many: bool = False) -> str:
        """Adds any lines that draw each task's noise, and gives its expression."""
        if not noise.spread:
            return self.source.constant("noise", np.array(noise.median))
        median = self.source.constant("median_noise", np.array(noise.median))
        spread = self.source.constant("noise_spread", np.array(noise.spread))
        z = self.draw("unit_noise", self.law("gaussian"), ["tasks"] * many)
        return self.record("task_noise", f"{median} * {self.math}.exp({spread} * {z})")


def shape_text(shape: Shape) -> str:
    return f"({', '.join(map(str, shape))}{',' * (len(shape) == 1)})"
