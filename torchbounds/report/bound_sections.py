"""The sections of a run that tuned or evaluated regret bounds on weight vectors."""

from collections.abc import Iterator

import numpy as np

from torchbounds.engine.grid_results import GridMeans
from torchbounds.priors.base import Prior
from torchbounds.report import plots, wording
from torchbounds.report.marginals import marginal_densities, mass_at_zero
from torchbounds.report.record import Record, Section
from torchbounds.report.wording import at_most, number
from torchbounds.runs.documents import (
    Contender,
    Curve,
    EvaluateResult,
    GridResult,
    Histogram,
    RankResult,
    Result,
    TuneResult,
)
from torchbounds.runs.readable import assumptions_in_words
from torchbounds.runs.stored import Stored
from torchbounds.runs.worth import ranking_in_words


def sections(record: Record, stored: Stored) -> Iterator[Section]:
    search, result = next(iter(record.searches().values()), record), record.result
    objective = wording.statistic_in_words(search.settings.objective if search.settings else "mean")
    described = wording.prior_in_words(stored.prior)
    if varied := record.settings.grid if record.settings else {}:
        described.append(f"That is the prior as given. The grid replaces {' and '.join(varied)}.")
    yield Section("prior", "The prior", described)
    horizons = {"horizon": varied["horizon"]} if "horizon" in varied else {}
    is_empty = isinstance(result, TuneResult) and result.beats_guessing is False
    yield Section(
        "guarantee",
        "A bound that does not beat guessing" if is_empty else "The guarantee",
        [wording.REGRET, *_findings(result, objective), "It assumes:"],
        items=assumptions_in_words(stored.assumptions | horizons).split("; "),
        footnote=f"The method is “{stored.assumptions['method']}”. {wording.REGRET_LIMITS}",
    )
    if isinstance(result, RankResult):
        yield _ranking(result, objective)
    if isinstance(tuned := search.result, TuneResult):
        if tuned.weights:
            yield _weights(stored.prior, tuned.weights)
        if tuned.curves:
            yield _curves(tuned.curves, objective, tuned.curves_use_a_sample)
    if isinstance(result, GridResult):
        yield _grid(result)
    if isinstance(result, EvaluateResult):
        yield _spread(result)


def _findings(result: Result | None, objective: str) -> Iterator[str]:
    if result is None:
        return
    rows = f"{result.rows:,} weight vectors"
    if isinstance(result, TuneResult):
        rows = "the weight vectors tuned on" if isinstance(result, RankResult) else rows
        yield (
            f"Over {rows}, the {objective} is {at_most(result.objective)} nats, "
            f"against {at_most(result.initial)} before tuning."
        )
        if result.guessing is not None:
            yield f"Guessing all classes equally likely loses {number(result.guessing)} nats."
    elif isinstance(result, GridResult):
        grid = GridMeans(result.grid, np.array(result.mean))
        for best in grid.shown():
            lowest = at_most(float(grid.means[best]))
            yield f"Over {rows}, the lowest mean bound is {lowest} nats{grid.assuming(best)}."
    elif isinstance(result, EvaluateResult):
        yield (
            f"Over {rows}, the mean bound is {at_most(result.mean)} "
            f"nats and the largest is {at_most(result.max)}."
        )


def ranked_row(entry: Contender, score: float) -> list[str]:
    error = f" ± {entry.standard_error:.2g}" if entry.standard_error else ""
    return [entry.name, number(score), number(entry.difference) + error]


def _ranking(result: RankResult, objective: str) -> Section:
    titles = ["Prior", "Held out, nats", "Above the best"]
    return Section(
        "ranking",
        "The families, ranked",
        [
            f"Each family was tuned on the same rows, and scored by the {objective} "
            f"on {result.held_out_rows:,} others.",
            ranking_in_words(result.ranking),
        ],
        table=[titles, *(ranked_row(entry, entry.held_out) for entry in result.ranking)],
        figure=plots.differences(result.ranking, "nats above the best"),
        caption="Each family's distance from the best. Any bars span two paired standard errors.",
    )


def _weights(prior: Prior, histogram: Histogram) -> Section:
    edges, counts = np.array(histogram.edges), np.array(histogram.counts, dtype=float)
    total, zeros, spike = round(histogram.total), round(histogram.zeros), mass_at_zero(prior)
    caption = f"{total:,} weights, with the prior's density for one weight picked at random."
    if spike or (zeros and not edges[0] <= 0 < edges[-1]):
        caption += (
            f" Not drawn: {zeros / total:.1%} are exactly 0, where the prior puts {spike:.1%}."
        )
    elif zeros:
        counts[np.searchsorted(edges, 0, "right") - 1] += zeros
        caption += f" {zeros / total:.1%} are exactly 0."
    if outside := total - zeros - round(sum(histogram.counts)):
        caption += f" Outside the range shown: {outside:,}."
    x = np.linspace(edges[0], edges[-1], 300)
    densities = marginal_densities(prior, x)
    heights = counts / (total * np.diff(edges))
    figure = plots.weights(edges, heights, x, None if densities is None else densities.mean(1))
    return Section(
        "weights", "The weights under the prior", [wording.WIDER], figure=figure, caption=caption
    )


def _curves(curves: dict[str, Curve], objective: str, sampled: bool) -> Section:
    drawn = []
    for name, curve in curves.items():
        label = name if curve.entries == 1 else f"{name}, mean of {curve.entries:,}"
        x, y = zip(*curve.points, strict=True)
        drawn.append(plots.Curve(label, x, y, curve.tuned))
    caption = f"The {objective} as each hyperparameter moves alone from its tuned value."
    if sampled:
        caption += " These curves are for a sample of the rows, so they may be a little off."
    title, figure = "The bound against each hyperparameter", plots.curves(drawn, "nats", "tuned")
    return Section("hyperparameters", title, figure=figure, caption=caption)


def _grid(result: GridResult) -> Section:
    grid = GridMeans(result.grid, np.array(result.mean))
    shown, drawn = grid.shown(), []
    for name, value in grid.setting(shown[-1]).items():
        x, y = grid.line(name, shown[-1])
        drawn.append(plots.Curve(name, x, y, x.index(value)))
    rows = [
        [name + grid.at_horizon(best), f"{len(result.grid[name]):,}", number(value)]
        for best in shown
        for name, value in grid.choices(best).items()
    ]
    return Section(
        "hyperparameters",
        "The bound over the grid",
        table=[["Varied", "Values", "Best"], *rows] if rows else (),
        figure=plots.curves(drawn, "nats", "best"),
        caption="The mean bound along each axis of the grid, through its best setting"
        f"{grid.at_horizon(shown[-1])}.",
    )


def _spread(result: EvaluateResult) -> Section:
    levels, bounds = [100 * level for level in result.quantiles], list(result.quantiles.values())
    rows = [(f"{100 * x:g}% of the rows are at most", y) for x, y in result.quantiles.items()]
    rows.append((f"Mean of the worst {100 * result.tail:g}%", result.cvar))
    rows += [(f"Row {entry.row:,}, among the worst", entry.bound) for entry in result.worst[:3]]
    return Section(
        "bounds",
        "The rows' bounds",
        table=[["Rows", "Bound, nats"], *([label, at_most(value)] for label, value in rows)],
        figure=plots.quantiles([*levels, 100], [*bounds, result.max]),
        caption="The share of the rows whose bound is at most each value.",
    )
