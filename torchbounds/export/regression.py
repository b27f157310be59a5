"""A fitted model in the terms that code for another tool needs."""

import dataclasses
import functools
import math
from typing import NamedTuple, Self

import numpy as np

from torchbounds.export.noncentered import NonCentered
from torchbounds.export.parts import CannotExpress, part_of
from torchbounds.inference.population import NestedGaussian
from torchbounds.io.atomic import read_json
from torchbounds.priors import HierarchicalGaussian
from torchbounds.runs.stored import Stored
from torchbounds.tasks.dataset import FALLBACK_SCALE
from torchbounds.tasks.encoding import Encoding
from torchbounds.tasks.model import Model
from torchbounds.tasks.storing import read_model

_USUAL_ROWS = 20

Product = tuple[tuple[str, str | None], ...]
"""A feature, as the variables that it multiplies, each with its level if it has levels."""


class Noise(NamedTuple):
    """Each task's ln noise is N(ln `median`, `spread`²)."""

    median: float
    spread: float


@dataclasses.dataclass(frozen=True)
class Regression:
    model: Model
    rows_a_task: float

    @classmethod
    def of(cls, run: Stored) -> Self | None:
        if "fit" not in run.document:
            return None
        path = run.folder / "result.json"  # An interrupted fit has none.
        result = read_json(path) if path.exists() else {}
        return cls(read_model(run), result.get("rows", _USUAL_ROWS) / result.get("tasks", 1))

    @property
    def encoding(self) -> Encoding:
        return self.model.encoding

    @property
    def likelihood(self) -> str:
        return self.encoding.likelihood

    @property
    def has_rows(self) -> bool:
        """Whether it was fitted on a table, and so knows the columns."""
        return self.encoding.target is not None

    @property
    def products(self) -> list[Product]:
        found: list[Product] = [()]
        for name, levels in self.encoding.categories.items():
            found += [((name, level),) for level in (levels[1:] if levels else [None])]
        return found

    @property
    def weight_names(self) -> list[str]:
        features, classes = self.encoding.features, self.encoding.classes or ()
        return [f"{label}: {name}" for label in classes for name in features] or features

    @property
    def width(self) -> float:
        """A little over a typical posterior's spread, as a share of the fallback's."""
        a_row = self.model.population.noise.level if self.likelihood == "linear" else 2.0
        if self.likelihood == "poisson":
            typical = np.r_[1, self.encoding.center[1:]]
            log_rate = self.model.in_table_units(self.model.moments[0]) @ typical
            a_row = math.exp(-np.clip(log_rate, -1, 20) / 2)
        return 1.5 * a_row / math.sqrt(self.rows_a_task) / FALLBACK_SCALE

    def noise(self, units: str = "table") -> Noise | None:
        if self.model.noise is None:
            return None
        own = self.model.population.noise
        return Noise(self.model.noise if units == "table" else own.level, own.spread)

    @property
    def levels(self) -> list[list[str]]:
        """The columns that name the nodes of each level, down to the tasks. A root has none."""
        task, depth = self.encoding.task, len(self.encoding.levels)
        return [task[:end] for end in range(len(task) + 1 - depth, len(task) + 1)]

    @functools.cached_property
    def prior(self) -> NonCentered:
        """Of any number of tasks' weights, in the table's units."""
        if not self.has_rows:
            raise CannotExpress(
                "it was fitted on coefficients, so it knows no table; export the prior alone"
            )
        encoding, prior = self.encoding, self.model.population.prior
        if isinstance(prior, NestedGaussian):
            form = NonCentered.gaussian(prior.loc.numpy(), list(prior.factors.numpy()))
        elif isinstance(prior, HierarchicalGaussian):
            form = NonCentered.gaussian(
                self.model.moments[0],
                [x.root().numpy() for x in prior._gaussian_levels(encoding.size)],
            )
        else:
            form = NonCentered.of(part_of(prior, encoding.shape), self.width)
        if self.model.fallback:
            if form.fallback:
                raise CannotExpress("it is a mixture with a fallback besides; fit with fallback 0")
            wide = encoding.isotropic(FALLBACK_SCALE)
            form = form.with_fallback(
                self.model.fallback, wide.loc.numpy(), wide.factors[0].numpy(), self.width
            )
        return form.mapped(*encoding.to_table())
