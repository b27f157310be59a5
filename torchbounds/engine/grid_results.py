"""A grid's mean bounds by its axes. The horizon is an assumption, so each has its own best."""

from dataclasses import dataclass

import numpy as np

from torchbounds.runs.events import Events

Index = tuple[int, ...]
MOST_HORIZONS = 12  # that are each given lines or curves of their own
_MOST_POINTS = 10_000


@dataclass(frozen=True)
class GridMeans:
    """`means` has one axis for each entry of `axes`."""

    axes: dict[str, list[float]]
    means: np.ndarray

    def best(self) -> list[Index]:
        """The lowest setting at each horizon, from the shortest. With no such axis there is one."""
        if "horizon" not in self.axes:
            return [_lowest(self.means)]
        axis, settings = list(self.axes).index("horizon"), []
        for at in np.argsort(self.axes["horizon"]).tolist():
            others = _lowest(self.means.take([at], axis))
            settings.append((*others[:axis], at, *others[axis + 1 :]))
        return settings

    def shown(self) -> list[Index]:
        """`best`, thinned evenly if there are too many to show."""
        best = self.best()
        places = np.linspace(0, len(best) - 1, min(len(best), MOST_HORIZONS))
        return [best[round(place)] for place in places]

    def setting(self, index: Index) -> dict[str, float]:
        return {name: axis[at] for (name, axis), at in zip(self.axes.items(), index, strict=True)}

    def choices(self, index: Index) -> dict[str, float]:
        """The hyperparameters of a setting."""
        return {name: value for name, value in self.setting(index).items() if name != "horizon"}

    def at_horizon(self, index: Index) -> str:
        """Words for the horizon of a setting, if the grid has several."""
        horizon = self.setting(index).get("horizon")
        return "" if horizon is None else f" at horizon {horizon:,.10g}"

    def assuming(self, index: Index) -> str:
        """The same, as the assumption of a bound."""
        horizon = self.setting(index).get("horizon")
        return "" if horizon is None else f", for at most {horizon:,.10g} examples"

    def line(self, name: str, through: Index) -> tuple[list[float], list[float]]:
        """One axis's values in rising order, and the means along it through a setting."""
        axis, order = list(self.axes).index(name), np.argsort(self.axes[name])
        means = np.moveaxis(self.means, axis, -1)[through[:axis] + through[axis + 1 :]]
        return np.take(self.axes[name], order).tolist(), means[order].tolist()

    def log(self, events: Events, settings: dict[str, str]) -> None:
        """A curve for each axis and horizon, and the best settings in HParams.

        A step must be a whole number, so it counts along the axis, and `values/` has the values.
        """
        shown = self.shown()
        for name in self.choices(shown[0]):
            curves = {f"bound/by {name}{self.at_horizon(i)}": self.line(name, i)[1] for i in shown}
            curves[f"values/{name}"] = sorted(self.axes[name])
            for step in range(0, count := len(self.axes[name]), 1 + count // _MOST_POINTS):
                events.scalars({tag: curve[step] for tag, curve in curves.items()}, step)
        chosen = {}
        if "horizon" in self.axes:
            for index in self.best()[:_MOST_POINTS]:
                best = {f"values/best {name}": x for name, x in self.choices(index).items()}
                step = round(min(self.setting(index)["horizon"], 2**62))
                events.scalars({"bound/by horizon": self.means[index], **best}, step)
            chosen = {n + self.at_horizon(i): x for i in shown for n, x in self.choices(i).items()}
        longest = shown[-1]
        events.hparams(
            settings | self.setting(longest) | chosen, {"objective/final": self.means[longest]}
        )


def _lowest(means: np.ndarray) -> Index:
    return tuple(map(int, np.unravel_index(means.argmin(), means.shape)))
