"""Tasks cut into batches of whole groups, which bounds the memory of one pass over them."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterator
from typing import Self

import numpy as np
import torch

from torchbounds.bounds.plan import flattened
from torchbounds.data.encoding import Encoding
from torchbounds.data.tasks import Tasks
from torchbounds.devices import HOST
from torchbounds.inference.nesting import Forest
from torchbounds.inference.population import GaussianPrior, NestedGaussian, Population, Shifted
from torchbounds.inference.rows import Rows
from torchbounds.inference.solution import Purpose, Solution
from torchbounds.inference.solve import Batch
from torchbounds.inference.summaries import Summaries
from torchbounds.numerics import records
from torchbounds.priors import Mixture, Prior

FALLBACK_SCALE = 2.5
_GIANT = 5000  # rows
# Entries in a batch's largest arrays: within the cache on a CPU, and enough to fill a GPU.
_BATCH_ENTRIES = {"cpu": 2**19, "cuda": 2**25}


def varying_shape(encoding: Encoding) -> tuple[int, ...]:
    """Of the weights that differ between tasks."""
    return (*encoding.shape[:-1], len(encoding.effects.varying))


def on_one_vector(population: Population, encoding: Encoding) -> Prior:
    """The prior of all a task's weights as one vector, with the shared effects in it."""
    prior, _, shared = population
    if isinstance(prior, NestedGaussian | Shifted):
        return prior
    varying = torch.tensor(encoding.positions(encoding.effects.varying), device=HOST)
    if shared is not None:
        return Shifted(shared, varying, (flattened(prior, varying_shape(encoding)),))
    flat = flattened(prior, encoding.shape)
    if not encoding.standardized or len(varying) == encoding.size:
        return flat
    # A named Student-t or Laplace prior has a mean, and a trace of scale, for every weight.
    loc = next(x for _, x, field in flat._hyperparameters() if field.units == "loc")
    own = flat._map(lambda _, x, field: x[varying] if field.per_feature else x)
    return Shifted(loc, varying, (records.changed(own, loc=None),))


def fallback_for(population: Population, encoding: Encoding, depth: int = 1) -> NestedGaussian:
    """The wide prior. Shared effects that are kept apart from a prior hold under it too."""
    wide = encoding.isotropic(FALLBACK_SCALE, depth)
    if population.shared is None:
        return wide
    varies = encoding.pattern.any(0).any(1)
    factors = wide.factors * varies * varies[:, None]
    return NestedGaussian(factors, wide.loc.where(varies, population.shared))


class Dataset:
    """Some of a table's tasks, encoded, on a device. A group is an outermost task."""

    def __init__(
        self,
        tasks: Tasks,
        encoding: Encoding,
        device: torch.device,
        chosen: np.ndarray | None = None,
        flat: bool = False,
        targets: np.ndarray | None = None,
    ) -> None:
        self.tasks, self.encoding, self.device, self.flat = tasks, encoding, device, flat
        self.nodes = tasks._nodes[-1:] if flat or encoding.nesting == "none" else tasks._nodes
        if encoding.nesting == "rooted" and not flat:
            self.nodes = np.pad(self.nodes, ((1, 0), (0, 0)))
        chosen = np.arange(len(tasks)) if chosen is None else chosen
        self.chosen = chosen[np.argsort(self.nodes[0, chosen], kind="stable")]
        self.groups, self.firsts = np.unique(self.nodes[0, self.chosen], return_index=True)
        self.lengths = tasks._lengths[self.chosen]
        if targets is None and tasks.target is not None:
            targets = encoding.targets(tasks)
        self.targets = targets

    @property
    def depth(self) -> int:
        return len(self.nodes)

    @functools.cached_property
    def node_counts(self) -> list[int]:
        """How many groups or tasks each level has."""
        return [len(np.unique(level[self.chosen])) for level in self.nodes]

    def subset(self, groups: np.ndarray) -> Self:
        chosen = self.chosen[np.isin(self.nodes[0, self.chosen], groups)]
        return type(self)(self.tasks, self.encoding, self.device, chosen, self.flat, self.targets)

    def under(self, encoding: Encoding) -> Self:
        """The same tasks in other units."""
        same = encoding is self.encoding
        return self if same else type(self)(self.tasks, encoding, self.device, self.chosen)

    def without_giants(self) -> Self:
        """Without the few groups, if any, that would take most of the time but count as one."""
        rows = np.add.reduceat(self.lengths, self.firsts)
        usual = rows <= max(_GIANT, 50 * np.median(rows))
        return self if usual.all() or usual.sum() < 10 else self.subset(self.groups[usual])

    def flattened(self) -> Self:
        """The same tasks, with any nesting ignored."""
        if self.depth == 1:
            return self
        return type(self)(self.tasks, self.encoding, self.device, self.chosen, True, self.targets)

    def sample(self, most: int, seed: int = 0) -> Self:
        """Whole groups at random, with about `most` tasks in all."""
        count = max(10, len(self.groups) * most // len(self.chosen))
        if count >= len(self.groups):
            return self
        return self.subset(np.random.default_rng(seed).choice(self.groups, count, replace=False))

    def folds(self, count: int, seed: int) -> Iterator[tuple[Self, Self]]:
        """Past and held-out groups, so that each group is held out once."""
        for held in np.array_split(np.random.default_rng(seed).permutation(self.groups), count):
            yield self.subset(np.setdiff1d(self.groups, held)), self.subset(held)

    @functools.cached_property
    def batches(self) -> list[Batch]:
        size, n = self.encoding.size, len(self.encoding.scale)
        a_row = 0 if self.summarized else n + 8 if size == n else n * n + (size // n) ** 2
        # Where few weights vary, most of the work is done once a batch, so batches are larger.
        few_vary = 8 * len(self.encoding.effects.varying) < n
        costs = np.add.reduceat(size * size + 8 * n + self.lengths * max(a_row, 1), self.firsts)
        costs //= 8 if few_vary else 1
        block = (np.cumsum(costs) - costs) // _BATCH_ENTRIES.get(self.device.type, 2**19)
        cuts = self.firsts[np.flatnonzero(np.diff(block)) + 1]
        starts = np.cumsum(self.tasks._lengths) - self.tasks._lengths
        return [self._batch(part, starts[part]) for part in np.split(self.chosen, cuts)]

    @property
    def summarized(self) -> bool:
        """Whether the log-loss is quadratic, so that a task's rows are needed only once."""
        return self.encoding.distribution._has_noise or self.encoding.target is None

    def _batch(self, chosen: np.ndarray, starts: np.ndarray) -> Batch:
        tasks, encoding, lengths = self.tasks, self.encoding, self.tasks._lengths[chosen]
        forest = Forest.of(self.nodes[:, chosen], self.device)
        if tasks._estimates is not None:
            known = tasks._estimates.summaries(chosen, encoding.applied[1], self.device)
            return Batch(chosen, known, forest)
        offsets = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
        rows = tasks._order[offsets + np.arange(len(offsets))]
        x = torch.as_tensor(encoding.inputs(tasks, rows), device=self.device)
        y = (
            x[:, 0]
            if self.targets is None
            else torch.as_tensor(self.targets[rows], device=x.device)
        )
        weight = offset = None
        if exposure := tasks._exposure:
            weight = torch.as_tensor(exposure.weight[rows] / encoding.weight_scale, device=x.device)
            offset = torch.as_tensor(exposure.offset[rows] / encoding.target_scale, device=x.device)
            if self.summarized:
                x, y = x * weight.sqrt()[:, None], (y - offset) * weight.sqrt()
        remembered = under_fallback = None
        if tasks._remembered is not None:
            at = tasks._remembered.positions[chosen]
            remembered, under_fallback = (
                x and x.picked(at, self.device) for x in tasks._remembered[:2]
            )
        if self.summarized:
            own = Summaries.of_rows(x, y, lengths)
            return Batch(chosen, own if remembered is None else own.filled_from(remembered), forest)
        tiles = Rows.tiled(
            x, y, lengths, encoding.predictors, encoding.distribution, weight, offset
        )
        tiles = dataclasses.replace(tiles, remembered=remembered)
        other = dataclasses.replace(tiles, remembered=under_fallback) if under_fallback else None
        return Batch(chosen, tiles, forest, other)

    @property
    def leftovers(self) -> np.ndarray:
        """Each linear task's sum of squared residuals from its own least squares."""
        parts = [batch.data for batch in self.batches if isinstance(batch.data, Summaries)]
        return torch.cat([part.leftover for part in parts]).cpu().numpy()

    @functools.cached_property
    def gram(self) -> np.ndarray:
        """XᵀX a row, over all the tasks."""
        total = torch.stack([batch.data.gram() for batch in self.batches]).sum(0)
        return total.cpu().numpy() / self.lengths.sum()

    def directions(self, features: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """The combinations of these features' weights that move a predictor, and those that do not.

        Both are columns of n entries. The first have a mean square of 1 in the predictor each, and
        the second are orthonormal.
        """
        sizes = np.ones(len(self.gram))
        if not self.encoding.standardized:  # A feature such as the year would dwarf the intercept.
            sizes = np.sqrt(np.where(self.gram.diagonal() > 0, self.gram.diagonal(), 1))
        chosen = np.diag(1 / sizes)[:, features]
        values, vectors = np.linalg.eigh(chosen.T @ self.gram @ chosen)
        seen, along = values > 1e-13 * values.max(initial=0), chosen @ vectors
        return along[:, seen] / np.sqrt(values[seen]), np.linalg.qr(along[:, ~seen]).Q

    @functools.cached_property
    def offsets(self) -> np.ndarray:
        """What turns each group's log-loss into the table's units."""
        return np.add.reduceat(self.encoding.loss_offsets(self.tasks)[self.chosen], self.firsts)

    def placed(self, population: Population, fallback: float = 0.0) -> Population:
        """As inference takes it: on one flat vector, on the device, with the fallback mixed in."""
        prior = on_one_vector(population, self.encoding)
        if fallback:
            weights = torch.tensor([1 - fallback, fallback], dtype=torch.float64, device=HOST)
            parts = prior, fallback_for(population, self.encoding, self.depth)
            prior = records.build(Mixture, {"weights": weights, "components": parts})
        return Population(prior.to(self.device), population.noise)

    def needs_an_estimate(self, population: Population) -> bool:
        """Whether a search can do better than a bound, where there is no closed form."""
        placed, batch = self.placed(population), self.batches[0]
        if GaussianPrior.of(placed.prior, self.encoding.size):
            return not self.summarized
        self.forget()
        batch.solve(placed, "total", 1e-3, integrate=True)
        return any(batch.proposals.values())

    def solutions(
        self, population: Population, fallback: float, tolerance: float = 1e-10
    ) -> Iterator[tuple[Batch, Solution]]:
        """Each batch's bounds and posteriors."""
        placed = self.placed(population, fallback)
        return ((batch, batch.solve(placed, "bound", tolerance)) for batch in self.batches)

    @torch.no_grad()
    def estimates(self, population: Population, fallback: float, tolerance: float) -> np.ndarray:
        """Each group's log-loss in the table's units, as nearly as can be had. It is no bound."""
        integrate, placed = self.needs_an_estimate(population), self.placed(population, fallback)
        purpose: Purpose = "search" if integrate else "bound"
        self.forget()
        losses = [x.solve(placed, purpose, tolerance, integrate).loss for x in self.batches]
        return torch.cat(losses).cpu().numpy() + self.offsets

    def losses_and_means(
        self, population: Population, fallback: float, tolerance: float = 1e-10
    ) -> tuple[np.ndarray, np.ndarray]:
        """Bounds on each group's log-loss, and each chosen task's encoded posterior mean."""
        by_batch = [
            (solution.loss, batch.posterior_mean(solution.posterior))
            for batch, solution in self.solutions(population, fallback, tolerance)
        ]
        losses, means = (torch.cat(part).cpu().numpy() for part in zip(*by_batch, strict=True))
        return losses + self.offsets, means

    def forget(self) -> None:
        """Drop the sites that a search left, so that the next pass does not depend on them."""
        for batch in self.batches:
            batch.memory.clear()
            batch.proposals.clear()

    def checksum(self) -> str:
        tasks, digest = self.tasks, hashlib.sha256(self.nodes.tobytes() + self.lengths.tobytes())
        if tasks._estimates is not None:
            digest.update(tasks._estimates.values.tobytes() + tasks._estimates.roots.tobytes())
        elif self.targets is not None:
            for rows in np.array_split(tasks._order, 1 + tasks.rows // 2**16):
                digest.update(self.encoding.inputs(tasks, rows).tobytes())
                digest.update(self.targets[rows].tobytes())
                for part in tasks._exposure[:2] if tasks._exposure else ():
                    digest.update(part[rows].tobytes())
        for part in self.encoding.to_table():
            digest.update(part.tobytes())
        return digest.hexdigest()
