"""A fitted model in the terms that code for another tool needs."""

import dataclasses
import functools
import itertools
import math
from typing import NamedTuple, Self

import numpy as np

from torchbounds import runs
from torchbounds.data.encoding import Encoding
from torchbounds.export.noncentered import NonCentered
from torchbounds.export.parts import CannotExpress, part_of, triangular
from torchbounds.fitting.regression.dataset import FALLBACK_SCALE
from torchbounds.fitting.regression.mixed_model import MixedModel
from torchbounds.fitting.regression.storing import read_model
from torchbounds.inference.population import GaussianPrior
from torchbounds.runs.folder import Run
from torchbounds.runs.stored import Stored

_USUAL_ROWS = 20


class Noise(NamedTuple):
    """Each task's ln noise is N(ln `median`, `spread`²)."""

    median: float
    spread: float


@dataclasses.dataclass(frozen=True)
class Regression:
    model: MixedModel
    rows_per_task: float

    @classmethod
    def of(cls, run: Stored) -> Self | None:
        if run.document.fit is None:
            return None
        if not Run(run.folder).finished:
            return cls(read_model(run), _USUAL_ROWS)
        result = Run(run.folder).result_of(runs.documents.FitResult)
        return cls(read_model(run), result.rows / result.tasks)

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
    def exposure(self) -> list[str]:
        """The names of what each row has beside its features and target, such as its offsets."""
        if not (formula := self.encoding.formula):
            return []
        trials = formula.failures or (formula.weights and self.likelihood == "logistic")
        given = {"offsets": formula.offsets, "trials": trials, "weight": formula.weights}
        given["standard_error"] = formula.standard_error
        return [name for name in given if given[name]]

    @property
    def law(self) -> str:
        return "binomial" if "trials" in self.exposure else self.likelihood

    @property
    def is_tempered(self) -> bool:
        """Whether `weight` multiplies the log-likelihood. A linear one divides the variance."""
        return "weight" in self.exposure and self.likelihood != "linear"

    @property
    def columns(self) -> list[str]:
        """The table's columns that the model reads."""
        encoding, formula = self.encoding, self.encoding.formula
        if formula is None:
            return [*encoding.task, encoding.target or "", *encoding.categories]
        syntax = formula.syntax
        parts = [syntax.target, syntax.failures, *syntax.offsets, *syntax.variables.values()]
        names = [name for part in parts if part for name in part.columns]
        names += [
            *itertools.chain(*formula.groups),
            formula.weights or formula.standard_error or "",
        ]
        return list(dict.fromkeys(filter(None, names)))

    @property
    def target(self) -> str:
        formula = self.encoding.formula
        return formula.syntax.target.name if formula else self.encoding.target or ""

    @property
    def width(self) -> float:
        """A little over a typical posterior's spread, as a share of the fallback's."""
        one_row = self.model.population.noise.level if self.likelihood == "linear" else 2.0
        if self.likelihood == "poisson":
            typical = np.r_[1, self.encoding.center[1:]]
            log_rate = self.model.in_table_units(self.model.moments[0]) @ typical
            one_row = math.exp(-np.clip(log_rate, -1, 20) / 2)
        return 1.5 * one_row / math.sqrt(self.rows_per_task) / FALLBACK_SCALE

    def noise(self, units: str = "table") -> Noise | None:
        if self.model.noise is None:
            return None
        unit = 1.0 if units == "table" else self.encoding.target_scale
        return Noise(self.model.noise / unit, self.model.population.noise.spread)

    @property
    def levels(self) -> list[list[str] | None]:
        """The columns that name each level's nodes. A root has none. With None, rows are tasks."""
        formula = self.encoding.formula
        groups = formula.groups if formula else [[name] for name in self.encoding.task]
        paths: list[list[str] | None] = [
            list(dict.fromkeys(path)) for path in itertools.accumulate(groups)
        ]
        paths = [[], *(paths or [None])]
        return paths[-len(self.encoding.levels) :]

    @functools.cached_property
    def prior(self) -> NonCentered:
        """The prior on any number of tasks' weights, in the table's units."""
        if not self.has_rows:
            raise CannotExpress(
                "it was fitted on coefficients, so it knows no table; export the prior alone"
            )
        encoding, prior, (shape, *to_encoded) = (
            self.encoding,
            self.model.population.prior,
            self.model.covered,
        )
        if self.model.is_named_gaussian:
            gaussian = self.model.gaussian()
            levels = map(self._by_block, gaussian.factors.numpy(), encoding.effects.blocks)
            form = NonCentered.gaussian(gaussian.loc.numpy(), list(levels))
        elif prior.family == "hierarchical":
            tree = GaussianPrior.of(prior, shape[0])
            assert tree is not None
            form = NonCentered.gaussian(tree.loc.numpy(), list(tree.factors.numpy()))
        else:
            form = NonCentered.of(part_of(prior, shape), self.width)
        if self.model.fallback:
            if form.fallback:
                raise CannotExpress("it is a mixture with a fallback besides; fit with fallback 0")
            wide = self.model.wide()
            form = form.with_fallback(
                self.model.fallback, wide.loc.numpy(), wide.factors[0].numpy(), self.width
            )
        return form.mapped(*to_encoded).mapped(*encoding.to_table())

    def _by_block(self, factor: np.ndarray, blocks: list[list[int]]) -> np.ndarray:
        """The factor without the trace of spread that a shared effect is stored with."""
        exact = np.zeros_like(factor)
        for own in map(self.encoding.positions, blocks):
            exact[np.ix_(own, own)] = triangular(factor[own])
        return exact
