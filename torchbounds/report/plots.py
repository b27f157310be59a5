"""The report's figures. Each function draws on a new figure."""

import contextlib
import io
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from torchbounds.runs.documents import Contender

_INK, _ACCENT, _BARS = "#1f5fa8", "#c8442b", "#c5d5e8"
_WIDTH, _DOTS = 7.6, 110
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # users' names may hold dollar signs
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "svg.fonttype": "none",  # the browser has glyphs for every script
    "svg.hashsalt": "torchbounds",
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


class Picture(NamedTuple):
    svg: bytes
    png: bytes
    width: int
    height: int


class Curve(NamedTuple):
    label: str
    x: Sequence[float]
    y: Sequence[float]
    marked: int


@contextlib.contextmanager
def style() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def render(figure: Figure) -> Picture:
    svg, png = io.BytesIO(), io.BytesIO()
    figure.savefig(png, format="png", dpi=_DOTS)
    figure.set_layout_engine("none")  # laying out is half of the time
    figure.savefig(svg, format="svg", metadata={"Date": None})
    width, height = (int(side * _DOTS) for side in figure.get_size_inches())
    return Picture(svg.getvalue(), png.getvalue(), width, height)


def _panels(count: int, height: float = 2.9) -> tuple[Figure, list[Axes]]:
    columns = 2 if count == 4 else min(count, 3)
    rows = math.ceil(count / columns)
    figure = Figure((_WIDTH, height if rows == 1 else 2.2 * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, at + 1) for at in range(count)]


def _label(name: str) -> str:
    shown = "".join(letter if letter.isprintable() else " " for letter in name)
    return shown if len(shown) <= 32 else shown[:31] + "…"


def _logarithmic(axes: Axes, which: str) -> None:
    """With plain tick labels, since the default ones need mathematical text."""
    axes.set(**{f"{which}scale": "log"})
    axis = getattr(axes, f"{which}axis")
    low, high = axis.get_view_interval()
    if high < 300 * low:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high < 30 * low else (1, 3)))
    if high < 3 * low:
        axis.set_major_locator(ticker.MaxNLocator(4))
    axis.set_major_formatter(ticker.FormatStrFormatter("%g"))
    axis.set_minor_formatter(ticker.NullFormatter())


def _under_density(
    axes: Axes, edges: np.ndarray, heights: np.ndarray, x: np.ndarray, density: np.ndarray | None
) -> None:
    axes.stairs(heights, edges, fill=True, color=_BARS, label="weights")
    if density is not None:
        axes.plot(x, density, color=_ACCENT, label="prior")
        # A pole, or a collapsed prior, would flatten everything else.
        axes.set_ylim(
            0, 1.08 * min(max(density.max(), heights.max()), 3 * heights.max() or np.inf) or 1
        )


def weights(
    edges: np.ndarray, heights: np.ndarray, x: np.ndarray, density: np.ndarray | None
) -> Figure:
    figure, (plain, tails) = _panels(2)
    for axes in plain, tails:
        _under_density(axes, edges, heights, x, density)
        axes.set_xlabel("weight")
    plain.set_ylabel("density")
    plain.legend()
    if heights.any():
        tails.set_ylim(heights[heights > 0].min() / 3, 2 * plain.get_ylim()[1])
        _logarithmic(tails, "y")
    tails.set_ylabel("density, log scale")
    return figure


def task_weights(
    panels: Sequence[tuple[str, np.ndarray, np.ndarray, np.ndarray | None]],
) -> Figure:
    """Each panel is a name, the tasks' weights, and points with the prior's density at them."""
    figure, all_axes = _panels(len(panels))
    for axes, (name, values, x, density) in zip(all_axes, panels, strict=True):
        bins = int(np.clip(2 * math.sqrt(len(values)), 10, 50))
        heights, edges = np.histogram(values, bins, (x[0], x[-1]), density=True)
        _under_density(axes, edges, heights, x, density)
        axes.set(title=_label(name), yticks=[])
        axes.locator_params("x", nbins=4)
    all_axes[0].legend()
    return figure


def caterpillars(names: Sequence[str], weights: Mapping[str, Mapping[str, Any]]) -> Figure:
    figure, all_axes = _panels(len(weights), 3.6)
    for axes, (weight, intervals) in zip(all_axes, weights.items(), strict=True):
        order, ranks = np.argsort(intervals["median"]), np.arange(len(names))
        low, middle, high = (np.take(intervals[end], order) for end in ("low", "median", "high"))
        axes.hlines(ranks, low, high, color=_BARS)
        axes.plot(middle, ranks, ".", color=_INK, markersize=5 if len(names) < 60 else 2)
        axes.set(title=_label(weight), yticks=[])
        if len(names) <= (24 if len(weights) < 4 else 12):
            axes.set_yticks(ranks, [_label(names[at])[:16] for at in order], fontsize=7)
        axes.locator_params("x", nbins=3)
    return figure


def calibration(
    bins: Sequence[Mapping[str, float]], coverage: Sequence[Mapping[str, float]]
) -> Figure:
    drawn = [(bins, "mean predicted", "mean observed"), (coverage, "interval", "share held")]
    figure, all_axes = _panels(1 + bool(coverage))
    for axes, (points, across, up) in zip(all_axes, drawn, strict=False):
        x, y = np.array([list(point.values()) for point in points]).T
        axes.plot(x, y, "o", color=_INK)
        axes.plot(ends := [min(*x, *y), max(*x, *y)], ends, color=_BARS, zorder=0)
        axes.set(xlabel=across, ylabel=up)
    return figure


def curves(drawn: Sequence[Curve], height_label: str, mark_label: str) -> Figure:
    figure, all_axes = _panels(len(drawn))
    for axes, (label, x, y, marked) in zip(all_axes, drawn, strict=True):
        axes.plot(x, y, ".-" if len(x) < 30 else "-", color=_INK)
        axes.plot(x[marked], y[marked], "o", color=_ACCENT)
        axes.set_title(f"{mark_label}: {x[marked]:.4g}", color=_ACCENT)
        axes.set_xlabel(_label(label))
        if min(x) > 0 and max(x) > 8 * min(x):
            _logarithmic(axes, "x")
        if min(y) > 0 and max(y) > 30 * min(y):
            _logarithmic(axes, "y")
    all_axes[0].set_ylabel(height_label)
    return figure


def convergence(histories: Mapping[str, Sequence[float]], height_label: str) -> Figure:
    figure, (whole, gap) = _panels(2)
    lines = []
    for name, history in histories.items():
        values = np.array(history)
        (line,) = whole.plot(values, ".-")
        lines.append(line)
        above = values - values.min()
        gap.plot(np.where(above > 0, above, np.nan), ".-", color=line.get_color(), label=name)
    for axes in whole, gap:
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
    whole.set_ylabel(height_label)
    gap.set_ylabel("above its lowest value")
    if any(max(history) > min(history) for history in histories.values()):
        _logarithmic(gap, "y")
    if len(lines) > 1:
        whole.legend(lines, map(_label, histories))
    return figure


def differences(entries: Sequence[Contender], label: str) -> Figure:
    figure, (axes,) = _panels(1, 0.9 + 0.32 * len(entries))
    errors = [2 * (entry.standard_error or 0) for entry in entries]
    gaps, places = [entry.difference for entry in entries], range(len(entries))
    axes.axvline(0, color=_BARS)
    axes.errorbar(gaps, places, xerr=errors, fmt="o", color=_INK, capsize=3)
    axes.set_yticks(places, [_label(entry.name) for entry in entries])
    axes.set(xlabel=label, ylim=(len(entries) - 0.5, -0.5))
    return figure


def audit(curve: Mapping[str, Sequence[float]]) -> Figure:
    figure, (axes,) = _panels(1)
    axes.plot(curve["horizon"], curve["bound"], ".-", color=_ACCENT, label="bound")
    axes.plot(curve["horizon"], curve["regret"], ".-", color=_INK, label="largest regret found")
    axes.set(xlabel="horizon", ylabel="nats")
    _logarithmic(axes, "x")
    axes.legend()
    return figure


def quantiles(percents: Sequence[float], bounds: Sequence[float]) -> Figure:
    figure, (axes,) = _panels(1)
    axes.plot(bounds, percents, "o:", color=_INK)
    axes.set(xlabel="bound, nats", ylabel="% of rows")
    return figure


def tensors(scales: Sequence[float], explained: Sequence[float]) -> Figure:
    figure, (left, right) = _panels(2)
    numbers = np.arange(1, len(scales) + 1)
    left.plot(numbers, scales, "o", color=_INK, markersize=3)
    right.bar(numbers, 100 * np.array(explained), color=_BARS)
    for axes, label in (left, "scale"), (right, "explained, %"):
        axes.set(xlabel="tensor", ylabel=label)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    _logarithmic(left, "y")
    return figure
