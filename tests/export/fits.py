"""Fits to export, each with new tasks whose posterior the exported code must reproduce."""

import dataclasses
import functools
import re
import tempfile
import warnings
from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from scipy import special

import torchbounds as tb
from tests.tasks import oracles, samples
from torchbounds.export.targets import export
from torchbounds.runs.stored import Stored

_RUNS = tempfile.TemporaryDirectory()


def with_sector(frame):
    """A factor whose baseline is not the first in the alphabet."""
    sector = np.where(frame.b > 0, "Catholic", "Public")
    return frame.assign(sector=pd.Categorical(sector, ["Public", "Catholic"]))


def flat_slopes():
    """Only the intercept varies, so the fitted covariance is singular."""
    return samples.table(tasks=12, rows=(8, 14), scales=(0.8, 0, 0))


def tilted(frame):
    """One task as it was, with a slope that might be either component's, and with a wild one."""
    one = frame[frame.shop == 0]
    tilts = enumerate([0, 0.22, 1])
    return pd.concat(one.assign(shop=k, y=one.y + tilt * (one.a - 50)) for k, tilt in tilts)


def few_rows(frame):
    return frame[frame.shop < 3].groupby("shop").head(4)


@dataclasses.dataclass(frozen=True, eq=False)
class Fit:
    table: Callable[[], pd.DataFrame]
    options: dict
    pick: Callable[[pd.DataFrame], pd.DataFrame] = few_rows
    likelihood: str = "linear"

    @functools.cached_property
    def fitted(self):
        run = tempfile.mkdtemp(dir=_RUNS.name)
        if "formula" not in self.options:
            return samples.fitted(self.table(), self.likelihood, run=run, **self.options)
        options = dict(self.options)
        columns = {name: options.pop(name, None) for name in ("standard_error", "weights")}
        tasks = tb.Tasks.from_formula(options.pop("formula"), self.table(), **columns)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            return tb.fit(tasks, self.likelihood, run=run, **options)

    @functools.cached_property
    def new(self):
        """As a file gives it back: with text in place of categories."""
        frame = self.pick(self.table()).reset_index(drop=True)
        return frame.astype(dict.fromkeys(frame.select_dtypes("category"), str))

    @property
    def one(self):
        """The rows of the second new task."""
        return self.new[self.new.shop == self.new.shop.unique()[1]]

    @property
    def last(self):
        return self.new[self.new.shop == self.new.shop.unique()[-1]]

    def code(self, target, model=False):
        return export(Stored.read(self.fitted.run), target, model=model)

    def run(self, target, model=False):
        names = {}
        exec(self.code(target, model), names)
        return names

    def inputs(self, frame):
        """The features by their names alone."""

        def column(name):
            variable, _, level = name.partition("=")
            values = frame.eval(re.sub(r"^(I|factor)\(", "(", variable).replace("^", "**"))
            return values.astype(str) == level if level else values

        columns = [np.prod([*map(column, x.split(":"))], 0) for x in self.fitted.features[1:]]
        return np.column_stack([np.ones(len(frame)), *columns]).astype(float)

    def in_its_units(self, frame):
        """x and y as the prior alone takes them, and the map from its weights to the table's."""
        x, y = self.inputs(frame), frame.y.to_numpy()
        if self.fitted.units == "table":
            return x, y, lambda theta: theta
        past, linear = self.table(), self.likelihood == "linear"
        matrix, offset = samples.standardizer(past, linear)
        matrix, offset = matrix[: x.shape[1], : x.shape[1]], offset[: x.shape[1]]
        scale = past.y.std(ddof=0) if linear else 1
        blocks = np.kron(np.eye(len(self.fitted.classes or [0])), matrix)
        y = (y - offset[0]) / scale if linear else y
        return x @ matrix / scale, y, lambda w: w @ blocks.T + np.resize(offset, len(blocks))

    def weighted_draws(self, rows):
        """One task's posterior, by importance sampling from the prior."""
        (x, y, to_table), fitted = self.in_its_units(rows), self.fitted
        generator = torch.Generator().manual_seed(0)
        draws = fitted.prior.sample((400_000, *fitted.loc.shape), generator).flatten(1).numpy()
        if self.options.get("prior") in ("horseshoe", "scale-mixture", "spike-and-slab"):
            # These are priors of the departures from a shared intercept.
            draws[:, 0] += (fitted.loc[0].item() - self.table().y.mean()) / self.table().y.std(
                ddof=0
            )
        if self.likelihood == "linear":
            noise = fitted.noise / (1 if fitted.units == "table" else self.table().y.std(ddof=0))
            losses = (((y - draws @ x.T) / noise) ** 2).sum(1) / 2
        else:
            losses = oracles.row_losses(self.likelihood, x, y, draws)
        weights = special.softmax(-losses)
        assert 1 / (weights**2).sum() > 1000
        return to_table(draws), weights

    def assert_sampled(self, draws, frame):
        """Draws (…, tasks, D) in the table's units have the posterior's centre and spread.

        Where ours is exact, or has hundreds of counts, those are its mean and deviation. Otherwise
        they are the median and half the central 68%, since a horseshoe has no moments.
        """
        if "formula" in self.options or tb.certify(self.fitted, frame).exact:
            ours = self.fitted.posterior(frame)
            center, spread = ours.mean.numpy(), ours.covariance.diagonal(0, 1, 2).sqrt().numpy()
            draws = np.asarray(draws).reshape(-1, *center.shape)
            found = draws.mean(0), draws.std(0)
        else:
            tasks = [_middle(*self.weighted_draws(x)) for _, x in frame.groupby("shop", sort=False)]
            center, spread = np.stack(tasks, 1)
            found = _middle(np.asarray(draws).reshape(-1, *center.shape))
        # Where the fitted spread is 0, a fallback of probability 1e-3 makes the whole deviation,
        # which no short chain can measure. So a twentieth of the noise is the least that counts.
        x = self.inputs(self.table())
        least = np.resize(0.05 * (self.fitted.noise or 1) / np.r_[1, x.std(0)[1:]], center.shape[1])
        unit = np.hypot(spread, least if self.fitted.fallback else 1e-4 * least)
        errors = np.abs((np.array(found) - [center, spread]) / unit).max((1, 2))
        print(f"the centre is off by {errors[0]:.3f} spreads, and the spread by {errors[1]:.3f}")
        assert errors.max() < 0.2


def _middle(draws, weights=None):
    low, median, high = np.quantile(
        draws, [0.16, 0.5, 0.84], 0, method="inverted_cdf", weights=weights
    )
    return median, (high - low) / 2


def _table(likelihood="linear", **options):
    return lambda: samples.table(likelihood, **{"tasks": 24, "rows": (8, 14)} | options)


def study():
    """With a column for each thing that a formula can ask for."""
    frame, random = with_sector(samples.table(tasks=16, rows=(8, 14))), np.random.default_rng(1)
    eta, size = (frame.y - 20) / 6, len(frame)
    n, w = random.integers(30, 60, size), random.integers(1, 4, size)
    counts = {
        "wins": random.binomial(n, special.expit(eta)),
        "deaths": random.poisson(n * np.exp(eta)),
    }
    return frame.assign(n=n, w=w, se=w / 2, period=random.integers(1, 4, size), **counts)


def _formula(text, likelihood="linear", pick=few_rows, **options):
    return Fit(study, {"formula": text} | options, pick, likelihood)


def _named(family, **options):
    return {"prior": family, "covariance": "diagonal", "max_steps": 10, "fallback": 0.1} | options


def _regions(frame):
    return frame[frame.shop.isin([0, 1, 2, 4, 5])].groupby("shop").head(4)


NESTED = {"task": "region/shop"}
FITS = {
    "singular": Fit(lambda: with_sector(flat_slopes()), {"features": ["a", "sector"]}),
    "fallback": Fit(flat_slopes, {"fallback": None}, tilted),
    "wide fallback": Fit(_table(), {"fallback": 0.2, "covariance": "scalar"}),
    "noise": Fit(_table(spread=0.6), {"noise": "per-task"}),
    "nested": Fit(_table(), NESTED, _regions),
    "nested fallback": Fit(
        flat_slopes,
        NESTED | {"fallback": 0.1},
        lambda x: tilted(x).assign(region=lambda x: x.shop // 2),
    ),
    "rooted": Fit(_table(), {"prior": tb.HierarchicalGaussian([1.0, 1.0]), "covariance": None}),
    "student-t": Fit(_table(spread=0.6), _named("student-t", noise="per-task")),
    "laplace": Fit(flat_slopes, _named("laplace", max_steps=30)),
    "given laplace": Fit(
        _table("logistic"),
        {"prior": tb.Laplace(np.ones(3)), "covariance": None, "max_steps": 10},
        likelihood="logistic",
    ),
    "horseshoe": Fit(_table(tasks=6), _named("horseshoe", max_steps=1)),
    "scale-mixture": Fit(_table(tasks=6), _named("scale-mixture", max_steps=1)),
    "spike-and-slab": Fit(_table(), _named("spike-and-slab", max_steps=3)),
    "poisson": Fit(_table("poisson"), {}, likelihood="poisson"),
    "softmax": Fit(
        _table("softmax"), _named("low-rank-gaussian", fallback=0), likelihood="softmax"
    ),
    "formula": _formula(
        "y ~ a * sector + I(b^2) + offset(-2 * b) + (1 + b:a + a | shop) + (1 | region)",
        pick=_regions,
        weights="w",
    ),
    "meta-analysis": _formula("y ~ log(a)", standard_error="se"),
    "binomial": _formula("cbind(wins, n - wins) ~ factor(period) + (1 | shop)", "logistic"),
    "rates": _formula("deaths ~ a + offset(log(n)) + (1 + b || shop)", "poisson", weights="w"),
}
CONTINUOUS = [name for name in FITS if name != "spike-and-slab"]
FORMULAS = [name for name, fit in FITS.items() if "formula" in fit.options]
