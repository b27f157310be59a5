"""Tuning a prior by gradient descent on its regret bound."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from torchbounds import runs
from torchbounds.bounds.plan import guessing_loss, row_axes
from torchbounds.design import Design
from torchbounds.devices import entry_point
from torchbounds.engine.opening import open_source
from torchbounds.engine.ranks import Ranks
from torchbounds.kernels import dispatch
from torchbounds.numerics.tensors import TensorLike, as_tensor
from torchbounds.optimize.checkpoint import Progress, SearchCheckpoint
from torchbounds.priors.base import Prior
from torchbounds.runs import stored, worth
from torchbounds.runs.folder import Run
from torchbounds.runs.job import Job, Store, run_job
from torchbounds.runs.readable import Readable, assumptions_in_words
from torchbounds.tuning import pictures
from torchbounds.tuning.descent import Descent
from torchbounds.tuning.tails import Criterion
from torchbounds.tuning.tunable import moving_names
from torchbounds.tuning.workload import Workload


@dataclasses.dataclass(frozen=True, eq=False)
class Tuned(Readable):
    """The result of `tune`.

    Attributes:
        prior: The tuned prior, with float64 hyperparameters on the device that was used.
        objective: Its objective in nats. This is a valid bound even if `converged` is false.
        converged: False if the steps ran out, or the optimum lies on a boundary.
        rows: How many bounds the objective covers.
        initial: The objective of the prior that was given.
        boundary: The hyperparameters that ran to a boundary, or that have no effect.
        message: How the search ended, in words.
        steps: How many steps it took.
        warnings: Reasons to doubt that the prior will suit new tasks.
        assumptions: What must hold for the bounds to, as in `prior.json`.
        guessing: For a classifier, the mean loss of giving every class the same chance, T ln K.
        beats_guessing: Whether the objective is under 90% of that. If not, `warnings` begins so.
        run: The run folder, if there is one.
        phi: With phi="learned", the φ that was reached.

    Example:
        >>> design = tb.Design.ball(horizon=12, likelihood=tb.Linear(noise=3.0))
        >>> tuned = tb.tune(tb.Gaussian(1.0), torch.tensor([[1.0], [-1.0]]), design)
        >>> round(tuned.prior.scale.item() ** 2, 2)  # minimises 1/(2σ²) + ½ ln(1 + 4σ²/3)
        1.5
    """

    prior: Prior
    objective: float
    converged: bool
    rows: int
    initial: float
    boundary: tuple[str, ...]
    message: str
    steps: int
    warnings: tuple[str, ...]
    assumptions: dict[str, Any] = dataclasses.field(repr=False)
    run: Path | None = None
    phi: Tensor | None = dataclasses.field(default=None, repr=False)
    guessing: float | None = None
    beats_guessing: bool | None = None
    _statistic: str = dataclasses.field(default="mean", repr=False)  # as in `objective=`
    _is_weighted: bool = dataclasses.field(default=False, repr=False)

    def _lines(self) -> list[tuple[str, str]]:
        too_long_to_print = [
            (f"  {name}", f"from {x.min():.4g} to {x.max():.4g}, median {x.median():.4g}")
            for name, x, _ in self.prior._hyperparameters()
            if x.numel() > 8
        ]
        rows = "the rows tuned on" if self._is_weighted else f"{self.rows:,} rows"
        covered = f"{self._statistic} over {rows}, {self.assumptions['method']}"
        verdicts = 1 if self.beats_guessing is False else 0  # which is then the first warning
        guessing = (
            [] if self.guessing is None else [("Guessing", f"loses {self.guessing:.6g} nats")]
        )
        return [
            *(("Verdict", warning) for warning in self.warnings[:verdicts]),
            ("Prior", repr(self.prior)),
            *too_long_to_print,
            ("Bound before", f"{self.initial:.6g} nats"),
            ("Bound after", f"{self.objective:.6g} nats ({covered})"),
            *guessing,
            ("Search", self.message),
            ("Assumptions", assumptions_in_words(self.assumptions)),
            *(("Warning", warning) for warning in self.warnings[verdicts:]),
        ]

    def _document(self, **for_plots: Any) -> "runs.documents.TuneResult":
        fields = {name: x for name, x in vars(self).items() if name != "phi" and name[0] != "_"}
        fields |= {"prior": stored.describe(self.prior), "run": self.run and str(self.run)}
        return runs.documents.TuneResult(**fields, **for_plots)


def load_tuned(folder: Run, search: Run | None = None) -> Tuned:
    """The result that a finished `tune` stored. For a ranking, `search` is the winner's run."""
    settings = (search or folder).settings()
    result = folder.result_of(runs.documents.TuneResult)
    return Tuned(
        stored.build(result.prior.plain()),
        result.objective,
        result.converged,
        result.rows,
        result.initial,
        tuple(result.boundary),
        result.message,
        result.steps,
        tuple(result.warnings),
        stored.Stored.read(folder.path).assumptions,
        folder.path,
        guessing=result.guessing,
        beats_guessing=result.beats_guessing,
        _statistic=settings.objective,
        _is_weighted=settings.weights is not None,
    )


@entry_point
@dispatch.at_any_size()
def tune(
    prior: Prior,
    theta: Any,
    design: Design,
    *,
    method: str = "exact",
    objective: str = "mean",
    freeze: str | Iterable[str] = (),
    phi: str = "optimal",
    run: str | os.PathLike[str] | None = None,
    weights: TensorLike | None = None,
    resume: bool = False,
    max_steps: int = 1000,
    device: str | torch.device | None = None,
    memory: float = 2**29,
    distributed: bool = False,
    progress: Progress | None = None,
) -> Tuned:
    """The prior of this family whose regret bounds on the rows of θ are lowest.

    Every hyperparameter that the prior was given moves, in the shape it was given. The search
    takes its units from the data, so it needs no learning rate and no good starting point.

    Args:
        prior, design, method: As for `regret_bound`, whose assumptions the result shares.
        theta: Weights of shape (rows, n) or (rows, K, n), from any source that `evaluate` takes.
        objective: "mean", "max", or "cvar:α", the mean of the worst share α of the bounds.
        freeze: Hyperparameters to leave as they are.
        phi: "optimal" solves for each row's φ. "learned" descends on φ together with the prior.
        run: A folder for `prior.json`, checkpoints and TensorBoard events. None writes nothing.
        weights: How much each row counts, of shape (rows,). A row with weight 0 is ignored.
        resume: Continue that run, if its data and settings are the same.
        max_steps: When to give up.
        device, memory, distributed: As for `evaluate`.
        progress: Called with each step's number and objective.

    Raises:
        KeyboardInterrupt: On Ctrl-C, with the best prior so far as its `prior` and in the run.

    Example:
        >>> theta = 2 * torch.randn(500, 4)
        >>> tuned = tb.tune(tb.Gaussian(0.1), theta, tb.Design.ball(1000, tb.Logistic()))
        >>> tuned.converged, round(tuned.prior.scale.item())
        (True, 2)
    """
    criterion, axes = Criterion.parse(objective), row_axes(prior, design)
    if not isinstance(phi, str) or phi not in ("optimal", "learned"):
        raise ValueError(f"phi must be 'optimal' or 'learned'; got {phi!r:.80}")
    if phi == "learned" and (method == "tight" or not design.likelihood._is_smooth):
        raise ValueError("a tight or Poisson bound chooses Q itself, so there is no φ to learn")
    if not (isinstance(max_steps, int) and max_steps > 0):
        raise ValueError(f"max_steps must be a positive whole number; got {max_steps!r}")

    def own_copy(tensor: Tensor) -> Tensor:
        is_large = tensor is design.inputs and not tensor.is_inference()
        return tensor.detach() if is_large else tensor.detach().clone()

    prior, design = tree_map(own_copy, (prior, design))
    moving = moving_names(prior, freeze)
    source = open_source(theta, axes, device, run if resume else None)
    ranks = Ranks.current(distributed, source.device)
    assumptions = stored.assumptions(design, method)

    @functools.cache
    @torch.no_grad()
    def workload() -> Workload:
        """This takes a first pass over the rows, which also finds their fingerprint."""
        return Workload(
            prior,
            design,
            source,
            method,
            weights=weights,
            moving=set(moving),
            memory=memory,
            ranks=ranks,
            fingerprint=run is not None,
            keep_theta=phi == "learned",
            for_the_mean=criterion.tail is None,
        )

    def settings() -> dict[str, Any]:
        work = workload()
        return stored.settings("tune", prior, design, method) | {
            "objective": criterion.name,
            "phi": phi,
            "moving": moving,
            "max_steps": max_steps,
            **source.draws(),
            "weights": None if weights is None else stored.digest(as_tensor(weights, "weights")),
            "data": {"shape": [work.count, *source.row_shape], "checksum": work.fingerprint},
        }

    def save_prior(folder: Run, best: Prior, converged: bool = False) -> None:
        row_shape = workload().layout.row
        folder.save_prior(best, assumptions, design, converged=converged, row_shape=row_shape)

    def compute(folder: Run | None) -> tuple[Tuned, Store]:
        work, plots = workload(), {}
        checkpoint = SearchCheckpoint(folder, ranks, progress)
        descent = Descent(
            work,
            prior,
            moving,
            criterion,
            checkpoint,
            learn_phi=phi == "learned",
            max_steps=max_steps,
        )
        with checkpoint.recording(save_prior):
            best = descent.run()
            losses = guessing_loss(work.layout, design)
            guessing = None if losses is None else float((losses * work.shares).sum())
            beats_guessing, doubts = worth.beats_guessing(best.objective, guessing), _doubts(work)
            if guessing is not None and not beats_guessing:
                verdict = worth.no_better_than_guessing(best.objective, guessing, assumptions)
                doubts = (verdict, *doubts)
            at_boundary = (_field_of(block, moving) for block in best.search.boundary_blocks)
            result = Tuned(
                prior=best.prior.to(source.device),
                objective=best.objective,
                converged=best.search.converged,
                rows=work.rows,
                initial=checkpoint.history[0],
                boundary=tuple(dict.fromkeys(at_boundary)),
                message=best.search.message,
                steps=best.search.steps,
                warnings=doubts,
                assumptions=assumptions,
                run=None if folder is None else folder.path,
                phi=best.phi,
                guessing=guessing,
                beats_guessing=beats_guessing,
                _statistic=criterion.name,
                _is_weighted=weights is not None,
            )
            if folder is not None:  # Every rank takes part in these passes.
                plots = descent.curves(best.search.point.x)
                plots["weights"] = pictures.weight_histogram(work)
                shown = {"method": method, "objective": criterion.name, "phi": phi}
                checkpoint.finish(shown | {"design": design.kind}, best.prior, best.objective)

        def store(folder: Run) -> "runs.documents.TuneResult":
            save_prior(folder, result.prior, result.converged)
            return result._document(history=checkpoint.history, **plots)

        return result, store

    result = run_job(Job(settings, compute, load_tuned), run, resume, ranks)
    for warning in result.warnings:
        warnings.warn(warning, stacklevel=4)
    return result


def _field_of(block: str, names: list[str]) -> str:
    return block if block in names else block.rpartition(".")[0]


def _doubts(work: Workload) -> tuple[str, ...]:
    if work.share_of_few <= 0.5:
        return ()
    return (
        f"the largest {work.few} of {work.count} rows hold {work.share_of_few:.0%} of the squared "
        "weights, so they decide the prior. If the weights were fitted to little data, that may be "
        "estimation noise: give the tasks' own rows to `fit` instead",
    )
