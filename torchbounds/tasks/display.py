"""What a run keeps for its printout and report: the tasks' intervals, and held-out calibration."""

import dataclasses
import warnings
from typing import Any

import numpy as np
import torch

from torchbounds.likelihoods import Linear, Poisson
from torchbounds.tasks.choice import Choice, fit_choice
from torchbounds.tasks.dataset import Dataset
from torchbounds.tasks.grouped import Tasks
from torchbounds.tasks.model import Model
from torchbounds.tasks.objective import ROUGH, Controls
from torchbounds.tasks.posterior import quantiles_along
from torchbounds.tasks.prediction import Predictor
from torchbounds.tasks.request import Request
from torchbounds.tasks.uncertainty.draws import FEW_DRAWS, Draws, Evidence, drawn
from torchbounds.tasks.whitening import Form

_SHOWN_TASKS, _SHOWN_WEIGHTS = 400, 6
_CALIBRATED_TASKS, _ENOUGH_ROWS, _MOST_ROWS, _FOLDS, _BINS = 2000, 400, 2000, 4, 5
_LEVELS = 0.5, 0.8, 0.95


def task_intervals(dataset: Dataset, model: Model, draws: Draws) -> dict[str, Any]:
    """How far a sample of the tasks departs from the shared effects: medians and 95% intervals.

    They are of the first weights that vary, in the table's units. The intercept is taken where
    the features have their mean, as at 0 it may say more of the slopes than of the task.
    """
    encoding, sample = model.encoding, dataset.sample(_SHOWN_TASKS)
    shown = np.flatnonzero(model.varies.any(0))[:_SHOWN_WEIGHTS]
    center, scale, _ = encoding.applied
    one_class = np.diag(1 / scale)
    one_class[0] += (encoding.center - center) / scale
    matrix = np.kron(np.eye(encoding.predictors), one_class * encoding.target_scale)[shown]
    along = torch.as_tensor(matrix, device=dataset.device)
    found = quantiles_along(along, model, sample, draws, [0.025, 0.5, 0.975], departures=True)
    weights = {
        encoding.weight_names[at]: dict(zip(("low", "median", "high"), own.tolist(), strict=True))
        for at, own in zip(shown, found.cpu().unbind(-1), strict=True)
        if own.isfinite().all()
    }
    names = dataset.tasks._names(np.sort(sample.chosen))
    return {"names": names, "weights": weights, "departures": True}


def calibration(
    dataset: Dataset, model: Model, request: Request, choice: Choice
) -> dict[str, Any] | None:
    """Fit the chosen model again without a quarter of the rows, and predict those from the rest."""
    if dataset.targets is None or dataset.tasks.rows < 2 * _FOLDS:
        return None
    sample, tasks = dataset.sample(_CALIBRATED_TASKS).without_giants(), dataset.tasks
    tasks = tasks._with_rows(np.isin(tasks._owners, sample.chosen))
    turns, parts = np.random.default_rng(request.seed).permutation(tasks.rows), []
    for fold in range(min(_FOLDS, -(-_ENOUGH_ROWS * _FOLDS // tasks.rows))):
        held = turns % _FOLDS == fold
        past = Dataset(
            tasks._with_rows(~held), dataset.encoding, dataset.device, targets=dataset.targets
        )
        asked = tasks._with_rows(held & (turns < _MOST_ROWS * _FOLDS))
        parts.append(_held_out(past, asked, model, request, choice))
    predicted, observed, weight, inside = (np.concatenate(x) for x in zip(*parts, strict=True))
    if not np.isfinite(predicted).all():
        return None
    bins = [
        {
            "predicted": float(np.average(predicted[rows], weights=weight[rows])),
            "observed": float(np.average(observed[rows], weights=weight[rows])),
        }
        for rows in np.array_split(predicted.argsort(), min(_BINS, len(predicted)))
    ]
    coverage = [
        {"level": a, "covered": float(b)} for a, b in zip(_LEVELS, inside.mean(0), strict=False)
    ]
    return {"rows": len(inside), "bins": bins, "coverage": coverage}


def _held_out(
    past: Dataset, asked: Tasks, whole: Model, request: Request, choice: Choice
) -> tuple[np.ndarray, ...]:
    """Predictions, targets and their weights, and whether each interval holds each row."""
    population = fit_choice(past, request, choice, Controls(ROUGH, 50)).population
    model, encoding = dataclasses.replace(whole, population=population).tidied(), whole.encoding
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        predictor = Predictor(model, asked, past.tasks, None, past.device)
        predicted = predictor.predict(None, lambda: None).mean.cpu().numpy()
    assert past.targets is not None
    observed = past.targets[predictor.rows] * encoding.target_scale + encoding.target_center
    inside, weight = np.zeros((len(observed), 0), dtype=bool), np.ones(predicted.size)
    if isinstance(encoding.distribution, Linear | Poisson):
        form = Form(choice.covariance, choice.noise)
        evidence = Evidence.of(past.under(encoding), model, form, request, precise=False)
        draws = drawn(model, form, evidence, None, FEW_DRAWS)
        tails = [(1 + side * level) / 2 for side in (-1, 1) for level in _LEVELS]
        low, high = predictor.quantiles(draws, tails).cpu().unflatten(0, (2, -1))
        seen = torch.from_numpy(observed)
        slack = 1e-9 * seen.abs()
        inside = ((low <= seen + slack) & (seen - slack <= high)).T.numpy()
    elif encoding.classes:
        observed = np.eye(encoding.predictors)[observed.astype(int)]
    elif asked._exposure:
        weight = asked._exposure.weight[predictor.rows]
    return predicted.ravel(), observed.ravel(), weight, inside
