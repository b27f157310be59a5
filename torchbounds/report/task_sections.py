"""The sections of a run that fitted a prior to past tasks' rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from torchbounds.priors.base import Prior
from torchbounds.report import plots, wording
from torchbounds.report.marginals import marginal_densities
from torchbounds.report.record import Record
from torchbounds.report.section import Section
from torchbounds.report.wording import at_most, number
from torchbounds.runs.stored import Stored
from torchbounds.runs.words import levels_in_words
from torchbounds.tasks import words

_MOST_PANELS = 12


def sections(record: Record, stored: Stored) -> Iterator[Section]:
    fit, result = record.fit, record.result
    names = fit["features"]
    if fit.get("classes"):
        names = [f"{label}: {name}" for label in fit["classes"] for name in names]
    text, table = wording.prior_in_words(stored.prior), []
    if fit.get("formula"):  # The table below says the rest.
        text = [f"The model is {fit['formula']['text']}"] + text * (
            stored.prior.family != "multivariate-gaussian"
        )
    if fit["units"] == "standardized":
        text.append("These values are for centred, standardised features.")
    if fit.get("noise") is not None:
        spread = fit.get("noise_spread")
        varies = (
            f", and between tasks its logarithm has standard deviation {number(spread)}"
            if spread
            else ""
        )
        text.append(f"The noise has standard deviation {number(fit['noise'])}{varies}.")
    if result.get("coefficients") is not None:
        table = words.coefficient_rows(result)
    elif result:
        levels = result["level_covariances"]
        spreads = [_deviations(covariance) for covariance in levels.values()]
        rows = zip(names, np.ravel(result["loc"]), *spreads, strict=True)
        table = [["Weight, in the table's units", "Mean", *(f"SD by {name}" for name in levels)]]
        table += [[name, *map(number, values)] for name, *values in rows]
    yield Section("prior", "The prior", text, table=table)
    yield _guarantee(fit, result, stored.assumptions["likelihood"])
    if result.get("choices"):
        yield Section("choices", "What was chosen", items=result["choices"])
    if (tasks := result.get("task_intervals")) and tasks["weights"]:
        shown = "Departures from the shared effects" if tasks.get("departures") else "The weights"
        yield Section(
            "tasks",
            "The tasks",
            figure=plots.caterpillars(tasks["names"], tasks["weights"]),
            caption=f"{shown} of {len(tasks['names']):,} tasks by rank, in the table’s units: "
            "medians and 95% intervals, with the prior’s own uncertainty included.",
        )
    if calibration := result.get("calibration"):
        yield Section(
            "calibration",
            "Held-out calibration",
            words.calibration_in_words(calibration),
            figure=plots.calibration(calibration["bins"], calibration["coverage"]),
            caption="The model was fitted again without these rows, and predicted them from the "
            "rest of their tasks. A calibrated model lies on the line.",
        )
    if result.get("task_weights"):
        varying = {name for level in result.get("spreads", {}).values() for name in level}
        yield _weights(stored.prior, names, result["task_weights"], fit["units"], varying or None)


def _deviations(covariance: list[list[float | None]]) -> np.ndarray:
    variances = np.diagonal(np.array(covariance, dtype=float))
    return np.sqrt(np.nan_to_num(variances, nan=np.inf))


def _guarantee(fit: dict[str, Any], result: dict[str, Any], likelihood: str) -> Section:
    levels = levels_in_words(fit)
    text = [wording.LOG_LOSS.format(unit="group of tasks" if levels else "task"), *levels]
    if result:
        total, tasks = result["log_loss"], result["tasks"]
        text.append(
            f"Over {tasks:,} past tasks the log-loss is at most {at_most(total)} nats, which is "
            f"{at_most(total / tasks)} a task."
        )
    task = fit["task"] if isinstance(fit["task"], str) else " / ".join(fit["task"])
    target = "" if fit["target"] is None else f" of “{fit['target']}”"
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
        found = marginal_densities(prior, x)
        known = found is not None and found.shape[1] in (1, len(names))
        density = found[:, at % found.shape[1]] if found is not None and known else None
        panels.append((names[at], weights[:, at], x, density))
    shown = f" These are the first {len(panels)} of {len(shown_at):,} weights." * (
        len(panels) < len(shown_at)
    )
    return Section(
        "weights",
        "The weights under the prior",
        figure=plots.task_weights(panels),
        caption=f"The posterior means of {len(weights):,} tasks, in "
        f"{'standardised' if units == 'standardized' else 'the table’s'} units. They are shrunk "
        f"towards the centre, so they spread less than the prior does.{shown}",
    )
