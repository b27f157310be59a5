"""Bounding every row of a source, in one pass and within a memory budget."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchbounds import runs
from torchbounds.bounds.plan import row_axes
from torchbounds.design import Design
from torchbounds.devices import entry_point
from torchbounds.engine.checkpoint import EvaluationCheckpoint
from torchbounds.engine.grid import Grid, varied
from torchbounds.engine.grid_results import GridMeans, Index
from torchbounds.engine.job import bounds_per_row
from torchbounds.engine.opening import mapped_files, open_source
from torchbounds.engine.outputs import Outputs
from torchbounds.engine.ranks import Ranks
from torchbounds.engine.running_stats import RunningStats
from torchbounds.engine.sweep import Pieces, Sweep
from torchbounds.numerics.tensors import TensorLike
from torchbounds.priors.base import Prior
from torchbounds.runs import ownership, stored
from torchbounds.runs.folder import Run
from torchbounds.runs.job import Job, Store, run_job
from torchbounds.runs.readable import Readable, assumptions_in_words

QUANTILES = (0.01, 0.1, 0.5, 0.9, 0.99, 0.999)


@dataclass(frozen=True, eq=False)
class Evaluation(Readable):
    """Statistics of the rows' bounds, in nats.

    Attributes:
        rows: How many bounds there are for each setting.
        mean, max: float64 tensors on the CPU, with one axis for each entry of the grid.
        quantiles: By level, each at most 1.5e-5 of itself too high. Empty with a grid.
        cvar: The mean of the worst `tail` share of the bounds. None with a grid.
        worst: Up to ten (row, bound) pairs, the highest first. Empty with a grid.
        best: With a grid, the `parameters` and `mean` of the setting with the lowest mean.
        best_by_horizon: With a grid of horizons, the same for each, from the shortest. A horizon
            is an assumption and not a choice, and `best` always has the shortest.
        assumptions: What must hold for the bounds to, as in `prior.json`.

    Example:
        >>> design = tb.Design.ball(horizon=3, likelihood=tb.Linear())
        >>> result = tb.evaluate(tb.Gaussian(1.0), torch.tensor([[0.0], [2.0]]), design)
        >>> round(result.mean.item(), 4)  # the mean of θ²/2 + ½ ln 4
        1.6931
    """

    rows: int
    mean: Tensor
    max: Tensor
    quantiles: dict[float, float]
    cvar: float | None
    worst: list[tuple[int, float]]
    best: dict[str, Any] | None
    assumptions: dict[str, Any] = field(repr=False)
    _prior: Prior = field(repr=False)
    _grid: dict[str, list[float]] = field(repr=False)
    _tail: float = field(repr=False)

    @property
    def best_by_horizon(self) -> list[dict[str, Any]]:
        if "horizon" not in self._grid:
            return []
        means = self._means()
        return [_described(self._prior, means, index) for index in means.best()]

    def _means(self) -> GridMeans:
        return GridMeans(self._grid, self.mean.numpy())

    def _lines(self) -> list[tuple[str, str]]:
        return [
            ("Rows", f"{self.rows:,}"),
            *(self._grid_lines() if self._grid else self._spread_lines()),
            ("Method", self.assumptions["method"]),
            ("Assumptions", assumptions_in_words(self.assumptions)),
        ]

    def _spread_lines(self) -> list[tuple[str, str]]:
        quantiles = (f"{100 * level:g}%: {bound:.5g}" for level, bound in self.quantiles.items())
        return [
            ("Prior", repr(self._prior)),
            ("Mean bound", f"{self.mean:.6g} nats"),
            ("Quantiles", ", ".join(quantiles)),
            ("CVaR", f"{self.cvar:.6g} (the mean of the worst {100 * self._tail:g}%)"),
            ("Largest", ", ".join(f"{bound:.6g} (row {row})" for row, bound in self.worst[:3])),
        ]

    def _grid_lines(self) -> list[tuple[str, str]]:
        means = self._means()
        lines = [("Grid", f"{self.mean.numel():,} settings of a {self._prior.family} prior")]
        for best in means.shown():
            choices = means.choices(best)
            values = ", ".join(f"{name} = {value:.6g}" for name, value in choices.items())
            lines.append((f"Best{means.at_horizon(best)}", values or repr(self._prior)))
            for name, value in choices.items():
                if len(axis := self._grid[name]) > 2 and value in (min(axis), max(axis)):
                    edge = f"{name} is at the edge of the grid, so a better value may lie beyond"
                    lines.append(("", edge))
            lines.append(("Mean bound", f"{self.mean[best]:.6g} nats there{means.assuming(best)}"))
            lines.append(("Largest", f"{self.max[best]:.6g} there"))
        if left_out := len(means.best()) - len(means.shown()):
            lines.append(("", f"best_by_horizon has {left_out:,} more horizons"))
        return lines

    def _document(self) -> "runs.documents.Document":
        fields: dict[str, Any] = {"rows": self.rows, "assumptions": self.assumptions}
        fields |= {"mean": self.mean.tolist(), "max": self.max.tolist()}
        fields["prior"] = stored.describe(self._prior)
        if self._grid:
            fields |= {"best": self.best, "grid": self._grid}
            if by_horizon := self.best_by_horizon:
                fields["best_by_horizon"] = by_horizon
            return runs.documents.GridResult(**fields)
        fields["worst"] = [{"row": row, "bound": bound} for row, bound in self.worst]
        fields |= {"quantiles": self.quantiles, "cvar": self.cvar, "tail": self._tail}
        return runs.documents.EvaluateResult(**fields)


def load_evaluation(folder: Run) -> Evaluation:
    """The result that a finished `evaluate` stored."""
    saved, grid = stored.Stored.read(folder.path), folder.settings().grid
    asked = saved.assumptions | _horizons(grid), saved.prior, grid
    if grid:
        over = folder.result_of(runs.documents.GridResult)
        mean, largest = torch.tensor([over.mean, over.max], dtype=torch.float64)
        return Evaluation(over.rows, mean, largest, {}, None, [], over.best.plain(), *asked, 0.0)
    one = folder.result_of(runs.documents.EvaluateResult)
    mean, largest = torch.tensor([one.mean, one.max], dtype=torch.float64)
    spread = one.quantiles, one.cvar, [(entry.row, entry.bound) for entry in one.worst]
    return Evaluation(one.rows, mean, largest, *spread, None, *asked, one.tail)


def _horizons(grid: Mapping[str, Any]) -> dict[str, Any]:
    return {"horizon": grid["horizon"]} if "horizon" in grid else {}


@entry_point
@torch.no_grad()
def evaluate(
    prior: Prior,
    source: Any,
    design: Design,
    *,
    method: str = "exact",
    grid: Mapping[str, TensorLike] | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    tail: float = 0.05,
    run: str | os.PathLike[str] | None = None,
    resume: bool = False,
    device: str | torch.device | None = None,
    memory: float = 2**28,
    distributed: bool = False,
    progress: Callable[[int, int | None], None] | None = None,
) -> Evaluation:
    """`regret_bound` for every row of a source that need not fit in memory.

    Args:
        prior, design, method: As for `regret_bound`, whose assumptions the results share.
        source: θ of shape (rows, n) or (rows, K, n), as a tensor, an array, a path, a folder or
            glob of shards, a `Sampler`, or an iterable of chunks.
        grid: Values for hyperparameters or "horizon". One pass serves every combination.
        out: A .npy file for each row's bound, of shape (*grid, rows). Without a grid, φ goes
            beside it in NAME.phi.npy.
        overwrite: Replace those files if they exist. An input is never replaced.
        tail: The share of rows that `cvar` averages.
        run: A folder for checkpoints, the result and TensorBoard histograms.
        resume: Continue that run, if its data and settings are the same.
        device: Where to compute. By default a tensor's own device, or else the CPU. "auto" is
            CUDA if there is one.
        memory: Bytes for chunks of rows. Results do not depend on it beyond rounding. If the GPU
            has less, the rows taken at once are halved until they fit.
        distributed: Share the rows among the ranks of the default process group, each of which
            must make the same call.
        progress: Called with the rows done and, if known, their total.

    Raises:
        torch.OutOfMemoryError: If the GPU has no room for even one row.

    Example:
        >>> theta, design = torch.ones(1000, 3), tb.Design.ball(100, tb.Logistic())
        >>> tb.evaluate(tb.Gaussian(1.0), theta, design).rows
        1000
        >>> over = tb.evaluate(tb.Gaussian(1.0), theta, design, grid={"scale": [0.1, 1, 10]})
        >>> over.best["parameters"]
        {'scale': 1.0}
    """
    if not 0 < tail <= 1:
        raise ValueError(f"tail must be a share above 0 and at most 1; got {tail!r}")
    data = open_source(source, row_axes(prior, design), device, run if resume else None)
    ranks = Ranks.current(distributed, data.device)
    axes = Grid.of(grid or {}, prior, design)
    outputs = Outputs(out, data, axes, overwrite, [*mapped_files(source), *design.files])
    if out is not None:
        ownership.refuse_stored_array(Path(out), run)
    sweep = Sweep(
        prior, design, data, method, axes, outputs, wants_phi=bool(out or run) and not grid
    )
    chunks = sweep.chunks(memory, ranks, needs_weights=run is not None)  # A run checksums them.

    def require_free_outputs() -> None:
        if run is None or not Run(Path(run)).begun:  # A refusal must leave no run to resume.
            outputs.require_free()

    def settings() -> dict[str, Any]:
        return stored.settings("evaluate", prior, design, method) | {
            "grid": _grid_values(axes),
            "tail": tail,
            "out": None if out is None else str(Path(out).resolve()),
            "data": data.identity(),
            **data.draws(),
        }

    def compute(folder: Run | None) -> tuple[Evaluation, Store]:
        stats, stop = RunningStats(axes.size, data.device), 0
        pieces = Pieces(data, stats, sweep.add)
        try:
            checkpoint = EvaluationCheckpoint(folder, data, stats, outputs, ranks)
            for turn, chunk in enumerate(chunks, 1):
                (theta, first), stop = checkpoint.unseen(chunk), chunk.stop
                if theta is not None:
                    pieces.add(theta, first)
                if turn % ranks.size == 0:
                    checkpoint.end_round(stop)
                if progress:
                    progress(stop, data.rows)
            stats = checkpoint.close(stop)
        except BaseException:
            if folder is None:  # With a run, the partial files are what resuming continues.
                outputs.discard()
            raise
        rows = stop * bounds_per_row(data, sweep.layout)
        result = _summarize(stats, rows, axes, tail, prior, design, method)

        def store(folder: Run) -> "runs.documents.Document":
            _log(folder, result, stats)
            assumptions = stored.assumptions(design, method)
            folder.save_prior(prior, assumptions, design, row_shape=sweep.layout.row)
            return result._document()

        return result, store

    ranks.from_leader(require_free_outputs)
    return run_job(Job(settings, compute), run, resume, ranks)


def _grid_values(grid: Grid) -> dict[str, list[float]]:
    return {name: axis.tolist() for name, axis in grid.axes.items()}


def _summarize(
    stats: RunningStats,
    rows: int,
    grid: Grid,
    tail: float,
    prior: Prior,
    design: Design,
    method: str,
) -> Evaluation:
    values = _grid_values(grid)
    asked = stored.assumptions(design, method) | _horizons(values), prior, values, tail
    mean, largest = (stats.sums.cpu() / rows).view(grid.shape), stats.peaks.cpu().view(grid.shape)
    if grid.axes:
        means = GridMeans(values, mean.numpy())
        best = _described(prior, means, min(means.best(), key=means.means.item))
        return Evaluation(rows, mean, largest, {}, None, [], best, *asked)
    quantiles = {level: stats.bounds.quantile(level) for level in QUANTILES}
    worst = [(int(row), value) for value, row in stats.worst.T.tolist()]
    cvar = stats.bounds.tail_mean(tail)
    return Evaluation(rows, mean, largest, quantiles, cvar, worst, None, *asked)


def _described(prior: Prior, means: GridMeans, index: Index) -> dict[str, Any]:
    setting = means.setting(index)
    parameters = stored.describe(varied(prior, setting))["parameters"]
    return {"parameters": parameters | _horizons(setting), "mean": float(means.means[index])}


def _log(folder: Run, result: Evaluation, stats: RunningStats) -> None:
    with folder.events() as events:
        if result._grid:
            settings = {name: result.assumptions[name] for name in ("method", "design")}
            result._means().log(events, {"family": result._prior.family, **settings})
            return
        events.scalars({"bound/mean": float(result.mean), "bound/max": float(result.max)}, 0)
        for tag, histogram in ("rows/bound", stats.bounds), ("rows/phi", stats.phis):
            _, counts, _, values = histogram.state()
            events.histogram(tag, values, 0, counts)
