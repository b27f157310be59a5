"""Bounding every row of a source, in one pass and within a memory budget."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchbounds.bounds.plan import row_axes
from torchbounds.design import Design
from torchbounds.devices import entry_point
from torchbounds.engine.checkpoint import EvaluationCheckpoint
from torchbounds.engine.grid import Grid, varied
from torchbounds.engine.job import bounds_per_row
from torchbounds.engine.opening import mapped_files, open_source
from torchbounds.engine.outputs import Outputs
from torchbounds.engine.pieces import Pieces
from torchbounds.engine.ranks import Ranks
from torchbounds.engine.running_stats import RunningStats
from torchbounds.engine.sweep import Sweep
from torchbounds.numerics.tensors import TensorLike
from torchbounds.priors.base import Prior
from torchbounds.runs import ownership, stored, words
from torchbounds.runs.folder import Run
from torchbounds.runs.lock import locked
from torchbounds.runs.readable import Readable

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
        assumptions: What must hold for the bounds to, as in `prior.json`.
    """

    rows: int
    mean: Tensor
    max: Tensor
    quantiles: dict[float, float]
    cvar: float | None
    worst: list[tuple[int, float]]
    best: dict[str, Any] | None
    assumptions: dict[str, Any] = field(repr=False)

    def _lines(self) -> list[tuple[str, str]]:
        if self.best:
            spread = [
                ("Best", f"{self.best['parameters']!r:.200}"),
                ("Mean there", f"{self.best['mean']:.6g} nats"),
            ]
        else:
            levels = ", ".join(f"{100 * q:g}%: {v:.5g}" for q, v in self.quantiles.items())
            spread = [("Mean bound", f"{self.mean:.6g} nats"), ("Quantiles", levels)]
            spread += [
                ("CVaR", f"{self.cvar:.6g}"),
                ("Largest", f"{self.max:.6g} (row {self.worst[0][0]})"),
            ]
        return [
            ("Rows", f"{self.rows:,}"),
            *spread,
            ("Assumptions", words.assumptions_in_words(self.assumptions, self.best)),
        ]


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
    """
    if not 0 < tail <= 1:
        raise ValueError(f"tail must be a share above 0 and at most 1; got {tail!r}")
    data = open_source(source, row_axes(prior, design), device, run if resume else None)
    ranks = Ranks.current(distributed, data.device)
    axes = Grid.of(grid or {}, prior, design)
    outputs = Outputs(out, data, axes, overwrite, mapped_files(source))
    if out is not None:
        ownership.refuse_stored_array(Path(out), run)
    sweep = Sweep(
        prior, design, data, method, axes, outputs, wants_phi=bool(out or run) and not grid
    )
    chunks = sweep.chunks(memory, ranks, needs_weights=run is not None)  # A run checksums them.
    values = {name: axis.tolist() for name, axis in axes.axes.items()}
    settings = stored.settings("evaluate", prior, design, method) | {
        "grid": values,
        "tail": tail,
        "out": None if out is None else str(Path(out).resolve()),
        "data": None if run is None else data.identity(),
        **data.draws(),
    }

    def start() -> Run | None:
        if run is None or not Run(Path(run)).begun:  # A refusal must leave no run to resume.
            outputs.require_free()
        return Run.start(run, settings, resume)

    with locked(run, ranks.from_leader):
        folder = ranks.from_leader(start)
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
        result = _summarize(
            stats, stop * bounds_per_row(data, sweep.layout), axes, tail, prior, design, method
        )
        if folder is not None and ranks.leads and not folder.finished:
            _log(folder, result, stats)
            facts = stored.assumptions(design, method)
            folder.save_prior(prior, facts, design, row_shape=sweep.layout.row)
            folder.finish(as_json(result) | ({"grid": values} if grid else {"tail": tail}))
    return result


def _summarize(
    stats: RunningStats,
    rows: int,
    grid: Grid,
    tail: float,
    prior: Prior,
    design: Design,
    method: str,
) -> Evaluation:
    facts = stored.assumptions(design, method)
    facts |= {name: axis.tolist() for name, axis in grid.axes.items() if name == "horizon"}
    mean, peak = (stats.sums.cpu() / rows).view(grid.shape), stats.peaks.cpu().view(grid.shape)
    if grid.axes:
        setting = grid.setting(int(mean.argmin()))
        parameters = stored.describe(varied(prior, design, setting)[0])["parameters"]
        parameters |= {name: value for name, value in setting.items() if name == "horizon"}
        best = {"parameters": parameters, "mean": float(mean.min())}
        return Evaluation(rows, mean, peak, {}, None, [], best, facts)
    quantiles = {level: stats.bounds.quantile(level) for level in QUANTILES}
    worst = [(int(row), value) for value, row in stats.worst.T.tolist()]
    return Evaluation(rows, mean, peak, quantiles, stats.bounds.tail_mean(tail), worst, None, facts)


def as_json(result: Evaluation) -> dict[str, Any]:
    fields = {"rows": result.rows, "mean": result.mean.tolist(), "max": result.max.tolist()}
    if result.best:
        return fields | {"best": result.best}
    worst = [{"row": row, "bound": value} for row, value in result.worst]
    return fields | {"quantiles": result.quantiles, "cvar": result.cvar, "worst": worst}


def _log(folder: Run, result: Evaluation, stats: RunningStats) -> None:
    with folder.events() as events:
        means, peaks = result.mean.flatten().tolist(), result.max.flatten().tolist()
        for step, (mean, peak) in enumerate(zip(means[:10_000], peaks, strict=False)):
            events.scalars({"bound/mean": mean, "bound/max": peak}, step)
        for tag, histogram in ("bound", stats.bounds), ("phi", stats.phis):
            _, counts, _, values = histogram.state()
            events.histogram(tag, values, 0, counts)
