"""The sections of a run that fitted a prior to past tasks' rows, or for few-shot heads."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from torchbounds.fitting.regression import words
from torchbounds.priors.base import Prior
from torchbounds.report import plots, wording
from torchbounds.report.marginals import marginal_densities
from torchbounds.report.record import Record, Section
from torchbounds.report.wording import at_most, number
from torchbounds.runs.documents import FitEntry, FitResult, HeadsEntry
from torchbounds.runs.readable import levels_in_words
from torchbounds.runs.stored import Stored

_MOST_PANELS = 12


def head_sections(record: Record, heads: HeadsEntry) -> Iterator[Section]:
    result = record.result if isinstance(record.result, FitResult) else None
    text = [
        f"In a new task, every class of “{heads.target}” has the same zero-mean Gaussian "
        f"prior on its intercept and its {len(heads.features):,} weights."
    ]
    if result:
        text.append(
            "Given the first rows of a past task, the posterior's mode loses "
            f"{number(result.log_loss)} nats per row on its later ones."
        )
    footnote = "That is an estimate. No regret bound covers the mode."
    yield Section("prior", "The prior for few-shot heads", text, footnote=footnote)
    if result and result.choices:
        yield Section("choices", "What was chosen", items=result.choices)


def sections(record: Record, stored: Stored, fit: FitEntry) -> Iterator[Section]:
    result, names = record.result if isinstance(record.result, FitResult) else None, fit.features
    if fit.classes:
        names = [f"{label}: {name}" for label in fit.classes for name in names]
    table = _effects_table(result, names) if result else []
    yield Section("prior", "The prior", _model_in_words(stored.prior, fit), table=table)
    yield _guarantee(fit, result, stored.assumptions["likelihood"])
    if result is None:
        return
    if result.choices:
        yield Section("choices", "What was chosen", items=result.choices)
    if (tasks := result.task_intervals) and tasks.weights:
        shown = "Departures from the shared effects" if tasks.departures else "The weights"
        yield Section(
            "tasks",
            "The tasks",
            figure=plots.caterpillars(tasks.names, tasks.plain()["weights"]),
            caption=f"{shown} of {len(tasks.names):,} tasks by rank, in the table’s units: "
            "medians and 95% intervals, with the prior’s own uncertainty included.",
        )
    if result.calibration:
        calibration = result.calibration.plain()
        yield Section(
            "calibration",
            "Held-out calibration",
            words.calibration_in_words(calibration),
            figure=plots.calibration(calibration["bins"], calibration["coverage"]),
            caption="The model was fitted again without these rows, and predicted them from the "
            "rest of their tasks. A calibrated model lies on the line.",
        )
    if result.task_weights:
        varying = {name for level in (result.spreads or {}).values() for name in level}
        yield _weights(stored.prior, names, result.task_weights, fit.units, varying or None)


def _model_in_words(prior: Prior, fit: FitEntry) -> list[str]:
    text = [f"The model is {fit.formula.text}"] if fit.formula else []
    if not (fit.formula and prior.family == "multivariate-gaussian"):  # The table describes that.
        text += wording.prior_in_words(prior)
    if fit.standardized_prior.loc is not None and fit.standardized_prior.factors is None:
        text.append("That is the prior of the varying weights' departures from the shared effects.")
    if fit.units == "standardized":
        text.append("These values are for centred, standardised features.")
    if fit.noise is not None:
        noise = f"The noise has standard deviation {number(fit.noise)}"
        if fit.noise_spread:
            spread = number(fit.noise_spread)
            noise += f", and between tasks its logarithm has standard deviation {spread}"
        text.append(f"{noise}.")
    return text


def _effects_table(result: FitResult, names: list[str]) -> list[list[str]]:
    if result.coefficients is not None:
        return words.coefficient_rows(result.plain())
    levels = result.level_covariances  # The earliest runs stored no standard errors.
    means = np.ravel(np.array(result.loc, dtype=float))
    rows = zip(names, means, *map(_deviations, levels.values()), strict=True)
    titles = ["Weight, in the table's units", "Mean", *(f"SD by {name}" for name in levels)]
    return [titles, *([name, *map(number, values)] for name, *values in rows)]


def _deviations(covariance: list[list[float | None]]) -> np.ndarray:
    variances = np.diagonal(np.array(covariance, dtype=float))
    return np.sqrt(np.nan_to_num(variances, nan=np.inf))


def _guarantee(fit: FitEntry, result: FitResult | None, likelihood: str) -> Section:
    levels = levels_in_words(fit)
    text = [wording.LOG_LOSS.format(unit="group of tasks" if levels else "task"), *levels]
    if result:
        total, tasks = result.log_loss, result.tasks
        text.append(
            f"Over {tasks:,} past tasks the log-loss is at most {at_most(total)} nats, which is "
            f"{at_most(total / tasks)} per task."
        )
    task = " / ".join(fit.task)
    target = "" if fit.target is None else f" of “{fit.target}”"
    assumed = [
        f"{likelihood} regression{target}, with its own weights for each “{task}”",
        "an exact Bayesian learner, not a MAP or other approximate fit",
        "for the prior to suit them, new tasks that are drawn as the past ones were",
    ]
    text.append("It assumes:")
    return Section("guarantee", "The guarantee", text, assumed, footnote=wording.LOG_LOSS_LIMITS)


def _weights(
    prior: Prior, names: list[str], task_weights: list[Any], units: str, varying: set[str] | None
) -> Section:
    weights, panels = np.reshape(task_weights, (len(task_weights), -1)), []
    shown_at = [at for at, name in enumerate(names) if varying is None or name in varying]
    for at in shown_at[:_MOST_PANELS]:
        low, high = weights[:, at].min(), weights[:, at].max()
        # Where the tasks agree to rounding, a range that tight could not be drawn.
        margin = max((high - low) / 2, 1e-3 * max(abs(low), abs(high))) or 1.0
        x = np.linspace(low - margin, high + margin, 201)
        densities = marginal_densities(prior, x)
        # A prior covers all the weights alike, or each of them, or each of those that vary.
        columns = {1: 0, len(shown_at): shown_at.index(at), len(names): at}
        known = densities is not None and densities.shape[1] in columns
        density = (
            densities[:, columns[densities.shape[1]]] if densities is not None and known else None
        )
        panels.append((names[at], weights[:, at], x, density))
    shown = ""
    if len(panels) < len(shown_at):
        shown = f" These are the first {len(panels)} of {len(shown_at):,} weights."
    return Section(
        "weights",
        "The weights under the prior",
        figure=plots.task_weights(panels),
        caption=f"The posterior means of {len(weights):,} tasks, in "
        f"{'standardised' if units == 'standardized' else 'the table’s'} units. They are shrunk "
        f"towards the centre, so they spread less than the prior does.{shown}",
    )
