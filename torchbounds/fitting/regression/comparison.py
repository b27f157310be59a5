"""Setting the fitted prior beside simpler ones, on held-out tasks."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchbounds.data.tasks import Tasks
from torchbounds.design import Design
from torchbounds.fitting.regression import diagnostics
from torchbounds.fitting.regression.choice import choose, fit_choice, paired
from torchbounds.fitting.regression.dataset import FALLBACK_SCALE, Dataset
from torchbounds.fitting.regression.fitter import fit_in_stages
from torchbounds.fitting.regression.objective import ROUGH, Controls
from torchbounds.fitting.regression.request import WHITENED, Request
from torchbounds.fitting.regression.whitening import Form, as_gaussian
from torchbounds.fitting.results import Comparison, conclude
from torchbounds.inference.population import NestedGaussian, Noise, Population
from torchbounds.likelihoods import Smooth
from torchbounds.priors import Gaussian
from torchbounds.tuning.tune import tune

_FITTED = "fitted"
_UNIT, _WIDE, _POOLED, _TWO_STAGE = "N(0, 1)", "N(0, 2.5²)", "complete pooling", "per-task fits"
_RIDGE = 10.0  # the prior scale that keeps a separable or short task's own fit finite
_TOLERANCE = ROUGH / 10
_MANY = 4000  # groups


def compare_regressions(
    tasks: Tasks, request: Request, folds: int, device: torch.device, say: Callable[[str], None]
) -> Comparison:
    """`compare` for regression tasks."""
    dataset = request.dataset(tasks, device)
    if request.encoding(dataset.encoding).nesting == "rooted":
        raise ValueError(
            "under this prior all tasks share a root, so none can be held out by itself; for "
            "nested tasks, use prior='hierarchical'"
        )
    if len(dataset.groups) < 3:
        raise ValueError(
            f"compare needs at least 3 values of {tasks.task[0]!r}; got {len(dataset.groups)}"
        )
    folds, scores = min(folds, len(dataset.groups)), []
    earlier: dict[tuple[str, str | None], Population] = {}
    for fold, (past, held) in enumerate(dataset.folds(folds, request.seed), 1):

        def say_with_fold(text: str, fold: int = fold) -> None:
            say(f"comparing, fold {fold} of {folds}: {text}")

        scores.append(_score(past, held, request, say_with_fold, earlier))
    losses = {name: np.concatenate([score[name] for score in scores]) for name in scores[0]}
    doubts, results = diagnostics.about_table(dataset), list[dict[str, Any]]()
    for name, loss in losses.items():
        if not (np.abs(loss) < 1e150).all():
            if name == _FITTED:
                raise ValueError("a held-out task's log-loss overflows; look for extreme values")
            doubts.append(f"{name} is left out, as its log-loss overflows on a held-out task")
            continue
        difference, error = paired(loss - losses[_FITTED], len(tasks))
        entry = {"name": name, "log_loss": float(loss.sum() / len(tasks))}
        results.append(entry | {"difference": difference, "standard_error": error})
    results.sort(key=lambda entry: entry["log_loss"])
    untuned = [entry for entry in results if entry["name"] in (_UNIT, _WIDE, _POOLED)]
    helped, verdict = conclude(untuned, "the best simple choice", "task", slack=_TOLERANCE)
    return Comparison(results, helped, verdict, len(tasks), folds, tuple(doubts))


def _score(
    past: Dataset,
    held: Dataset,
    request: Request,
    say: Callable[[str], None],
    earlier: dict[tuple[str, str | None], Population],
) -> dict[str, np.ndarray]:
    """Among many tasks, a fold starts from an `earlier` one's fit, and Q is only roughly solved."""
    choice, many, encoding = choose(past, request, say), len(past.groups) > _MANY, past.encoding
    controls, precision = (Controls(ROUGH), 1e-3) if many else (Controls(_TOLERANCE), 1e-10)
    say("fitting")
    near = earlier.get(choice[:2]) if many and request.prior in WHITENED else None
    near = near if request.start is None else None
    fitted = fit_choice(past, request, choice, dataclasses.replace(controls, near=near))[0]
    earlier[choice[:2]] = fitted
    own = held.under(request.encoding(encoding))
    scores = own.estimates(fitted, request.fallback_for(len(past.chosen)), precision)
    losses, alone, flat = (
        {_FITTED: _by_group(held, own, scores)},
        held.flattened(),
        past.flattened(),
    )
    rivals = {_UNIT: encoding.isotropic(1.0), _WIDE: encoding.isotropic(FALLBACK_SCALE)}
    rivals |= {
        _POOLED: encoding.isotropic(0.0),
        _TWO_STAGE: _tuned_on_own_fits(flat.sample(_MANY), fitted.noise, precision),
    }
    level, spread = fitted.noise.level, fitted.noise.spread
    for name, prior in rivals.items():
        say(name)
        rest = Form(None, choice.noise, loc=name == _POOLED)
        rival = Population(prior, Noise(level, max(abs(spread), 0.1) if spread else 0.0))
        if rest.loc or rest.noise:
            exact = dataclasses.replace(controls, integrate=False)  # With no spread, the bound is.
            rival = fit_in_stages(flat, rival, rest, exact).population
        losses[name] = _by_group(held, alone, alone.estimates(rival, 0.0, precision))
    return losses


def _by_group(held: Dataset, finer: Dataset, losses: np.ndarray) -> np.ndarray:
    owners = held.nodes[0, finer.chosen[finer.firsts]]
    return np.bincount(np.searchsorted(held.groups, owners), losses)


def _tuned_on_own_fits(past: Dataset, noise: Noise, precision: float) -> NestedGaussian:
    """Fit each task alone, then `tune` a Gaussian's mean and scales on those weights."""
    encoding, horizon = past.encoding, past.lengths[:, None].astype(float)
    ridge = Population(encoding.isotropic(_RIDGE), noise)
    weights = torch.from_numpy(past.losses_and_means(ridge, 0.0, precision)[1])
    if past.summarized:
        curvature = float(past.gram.diagonal().mean()) / noise.level**2
    else:
        curvature = encoding.distribution._typical_curvature(torch.from_numpy(past.targets))
    start = Gaussian(torch.ones_like(weights[0]), torch.zeros_like(weights[0]))
    design = Design.standardized(torch.from_numpy(horizon), Smooth(weights.new_tensor(curvature)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # Its advice is to use `fit`.
        tuned = tune(start, weights, design, max_steps=200).prior
    return as_gaussian(tuned)
