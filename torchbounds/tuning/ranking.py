"""Several families tuned on some rows, and ranked on the others."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchbounds import runs
from torchbounds.bounds.plan import row_axes
from torchbounds.design import Design
from torchbounds.devices import entry_point
from torchbounds.engine.opening import choose_device, open_source
from torchbounds.engine.ranks import Ranks
from torchbounds.engine.sampler import Sampler
from torchbounds.io.rows import Rows
from torchbounds.priors.base import Prior
from torchbounds.runs import stored
from torchbounds.runs.events import Events
from torchbounds.runs.folder import Run
from torchbounds.runs.job import Job, Store, run_job
from torchbounds.tuning.tails import Criterion, worst_weights
from torchbounds.tuning.tune import Tuned
from torchbounds.tuning.workload import Workload


class _Scored(NamedTuple):
    name: str
    tuned: Tuned
    bounds: Tensor  # on this rank's share of the held-out rows
    score: float  # the objective over all of them


def held_out_rows(count: int, share: float, seed: int) -> Tensor:
    """A mask of rows chosen at random, since files are often sorted."""
    held = round(count * share) if 0 < share < 1 else 0
    if not 2 <= held < count:
        raise ValueError(
            f"ranking needs at least 2 rows held out and 1 to tune on, but a holdout of {share:g} "
            f"takes {held} of {count}"
        )
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed)) < held


@entry_point
def rank(
    priors: Mapping[str, Prior],
    source: Rows,
    design: Design,
    tune_one: Callable[[str, Tensor, Path], Tuned],
    *,
    method: str,
    objective: str,
    holdout: float,
    seed: int,
    run: Path,
    resume: bool,
    device: str | torch.device,
    distributed: bool,
    memory: float = 2**29,
) -> "runs.documents.RankResult":
    """Tune each prior through tune_one(name, row weights, folder), and rank them, best first.

    The result is the winner's, with a `ranking` beside it. Where rows hold several tasks, a flat
    prior's bounds are added over them, so that it can be set beside a hierarchical one.
    """
    device = choose_device(device, source, run if resume else None)
    ranks, criterion = Ranks.current(distributed, device), Criterion.parse(objective)
    for prior in priors.values():
        if len(source.shape) <= row_axes(prior, design):
            raise ValueError(
                f"{source.name} is a single row for {prior.family}; ranking needs many"
            )
    held = held_out_rows(source.shape[0], holdout, seed)
    count = int(held.sum())
    settings = {"command": "rank", "priors": list(priors), "holdout": holdout, "seed": seed}
    settings |= {"draws": device.type} if isinstance(source, Sampler) else {}

    def scored(name: str) -> _Scored:
        tuned = tune_one(name, (~held).double(), run / name)
        bounds, shares = _held_out(tuned.prior, source, design, method, held, device, memory, ranks)
        if criterion.tail is not None:
            shares = _worst_shares(bounds, criterion.caps(shares), ranks)
        return _Scored(name, tuned, bounds, float(ranks.sum(bounds @ shares)))

    def compared(entry: _Scored, best: _Scored) -> dict[str, Any]:
        gap = entry.score - best.score
        squares = float(ranks.sum((entry.bounds - best.bounds - gap).square().sum()))
        error = math.sqrt(squares / (count * (count - 1))) if criterion.tail is None else None
        own = {"name": entry.name, "held_out": entry.score, "difference": gap}
        return own | {"standard_error": error} | entry.tuned._document().plain()

    def compute(_: Run | None) -> tuple["runs.documents.RankResult", Store]:
        entries = sorted(map(scored, priors), key=lambda entry: entry.score)
        winner, ranking = entries[0].tuned, [compared(entry, entries[0]) for entry in entries]
        own = {"run": str(run), "held_out_rows": count, "ranking": ranking}
        result = runs.documents.RankResult.model_validate(winner._document().plain() | own)

        def store(folder: Run) -> "runs.documents.RankResult":
            for entry in entries:
                with Events(run / entry.name, "ranking") as events:
                    events.scalars({"objective/held_out": entry.score}, 0)
            row_shape = source.shape[-row_axes(winner.prior, design) :]
            more = {"converged": winner.converged, "row_shape": row_shape}
            folder.save_prior(winner.prior, stored.assumptions(design, method), design, **more)
            return result

        return result, store

    return run_job(Job(lambda: settings, compute), run, resume, ranks)


def _worst_shares(values: Tensor, caps: Tensor, ranks: Ranks) -> Tensor:
    worst = worst_weights(lambda: [(values, caps)] if len(values) else [], 0.0, ranks)
    return worst.weights(values, caps) if worst else torch.full_like(values, math.nan)


@torch.no_grad()
def _held_out(
    prior: Prior,
    source: Rows,
    design: Design,
    method: str,
    held: Tensor,
    device: str | torch.device,
    memory: float,
    ranks: Ranks,
) -> tuple[Tensor, Tensor]:
    """This rank's held-out bounds and their shares, in an order that no family's chunks affect."""
    data = open_source(source, row_axes(prior, design), device)
    work = Workload(
        prior,
        design,
        data,
        method,
        weights=held,
        moving=set(),
        memory=memory,
        ranks=ranks,
        fingerprint=False,
    )
    aligned, values = work.layout.prior(prior), work.shares.new_zeros(len(held))
    for batch in work.batches():
        values[batch.rows] = (
            batch.bound(aligned, work.spec).value.reshape(len(batch.data), -1).sum(1)
        )
    mine = ranks.sum(values[held.to(values.device)])[ranks.rank :: ranks.size]
    return mine, torch.full_like(mine, 1 / int(held.sum()))
