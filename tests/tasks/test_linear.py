import mpmath
import numpy as np
import pandas as pd
import pytest
from scipy import integrate, optimize, stats

import torchbounds as tb
from tests.tasks.oracles import designs, gaussian_loss, linear_loss
from tests.tasks.samples import COLUMNS, fitted, moments, standardizer, table
from torchbounds.inference import exact


def each(frame):
    return list(designs(frame, **COLUMNS))


def log_integral(log_density, low, high):
    grid = np.linspace(low, high, 400)
    heights = np.array([log_density(point) for point in grid])
    peak = heights.max()
    area = integrate.quad(
        lambda u: np.exp(log_density(u) - peak),
        low,
        high,
        points=[grid[heights.argmax()]],
        limit=300,
    )[0]
    return peak + np.log(area)


@pytest.mark.parametrize("covariance", ["scalar", "diagonal", "full"])
def test_the_fit_is_the_dense_likelihoods_minimum(covariance):
    frame = table(tasks=20)
    result, tasks = fitted(frame, covariance=covariance), each(frame)
    dense = sum(linear_loss(*task, *moments(result), result.noise) for task in tasks)
    assert result.converged
    assert result.log_loss == pytest.approx(dense, abs=1e-8)
    matrix, offset = standardizer(frame)
    count = {"scalar": 1, "diagonal": 3, "full": 9}[covariance]

    def loss(p):
        factor = matrix @ (p[4:].reshape(3, 3) + np.eye(3) if count == 9 else p[4:] * np.eye(3))
        prior = matrix @ p[:3] + offset, factor @ factor.T, np.exp(p[3])
        return sum(linear_loss(*task, *prior) for task in tasks)

    best = optimize.minimize(loss, np.full(4 + count, 0.3))
    assert result.log_loss == pytest.approx(best.fun, abs=1e-5)


def test_noise_per_task_is_integrated_for_long_short_and_odd_tasks():
    result = fitted(table(tasks=80, rows=(10, 30), spread=0.5), noise="per-task")
    assert result.noise_spread == pytest.approx(0.5, abs=0.12)
    assert result.noise == pytest.approx(1.5, rel=0.2)
    new = pd.concat([table(tasks=5, seed=1), table(tasks=1, rows=(150, 151)).assign(shop=5)])
    new.loc[new.shop == 0, "y"] += 3000  # so far out that only noise explains it
    new.loc[new.shop == 1, "a"] = 50.0
    found = tb.certify(result, new)
    for bound, task in zip(found.per_task, each(new), strict=True):

        def height(u, task=task):
            prior = stats.norm.logpdf(u, np.log(result.noise), result.noise_spread)
            return prior - linear_loss(*task, *moments(result), np.exp(u))

        assert -1e-8 <= bound + log_integral(height, -5, 10) <= 1e-6
    assert found.exact


def test_student_t_is_exact_and_learns_its_tails():
    frame = table(tasks=150, rows=(8, 12), scales=(0, 0, 0))
    random = np.random.default_rng(1)
    weights = random.normal(size=(150, 3)) / np.sqrt(random.chisquare(3, (150, 1)) / 3)
    frame["y"] += 3 * (weights[frame.shop] * np.c_[frame.a**0, frame.a / 10 - 5, 7 * frame.b]).sum(
        1
    )
    result = fitted(frame, prior="student-t", covariance="diagonal")
    df, (loc, covariance) = result.prior.df.item(), moments(result)
    assert 2.2 < df < 4.5
    assert result.log_loss < fitted(frame, covariance="diagonal").log_loss - 10
    matrix, offset = standardizer(frame)
    scale = matrix @ np.diag(result.prior.scale**2) @ matrix.T
    np.testing.assert_allclose(covariance, scale * df / (df - 2), atol=1e-9)
    np.testing.assert_allclose(loc, matrix @ result.prior.loc.numpy() + offset)
    new = table(tasks=4, seed=2)
    new.loc[new.shop == 0, "y"] += 500
    for bound, task in zip(tb.certify(result, new).per_task, each(new), strict=True):

        def height(u, task=task):
            prior = stats.gamma.logpdf(np.exp(u), df / 2, scale=2 / df) + u
            return prior - linear_loss(*task, loc, scale / np.exp(u), result.noise)

        assert -1e-8 <= bound + log_integral(height, -20, 4) <= 1e-5


@pytest.mark.parametrize("noise", ["pooled", "per-task"])
def test_laplace_is_exact_or_a_close_upper_bound(noise):
    frame = table(rows=(4, 14), spread=0.4)
    result = fitted(frame, features=[], prior="laplace", covariance="scalar", noise=noise)
    loc, scale = result.loc.item(), np.sqrt(result.covariance.item() / 2)
    found = tb.certify(result, frame)
    w, (nodes, masses) = np.linspace(-30, 70, 4001), np.polynomial.hermite_e.hermegauss(61)
    levels = result.noise * np.exp(result.noise_spread * nodes)[:, None]
    for bound, (_, y) in zip(found.per_task, each(frame), strict=True):
        squares = ((y[:, None] - w) ** 2).sum(0)
        given = np.exp(-squares / (2 * levels**2)) / (np.sqrt(2 * np.pi) * levels) ** len(y)
        truth = integrate.trapezoid(
            masses @ given / masses.sum() * stats.laplace.pdf(w, loc, scale), w
        )
        assert -1e-4 <= bound + np.log(truth) <= (1e-4 if noise == "pooled" else 0.15)
    assert found.exact == (noise == "pooled")


def test_nested_tasks_match_a_dense_covariance():
    frame = table(tasks=36)
    frame["country"], frame["shop"] = frame.region // 3, frame.shop % 4  # labels repeat
    result = fitted(frame, task="country/region/shop")
    assert result.tasks == 36
    x = np.c_[np.ones(len(frame)), frame[["a", "b"]]]
    same, joint = True, result.noise**2 * np.eye(len(frame))
    for name, level in result.level_covariances.items():
        same = same & (frame[name].to_numpy() == frame[name].to_numpy()[:, None])
        joint += same * (x @ level.numpy() @ x.T)
    residual = frame.y.to_numpy() - x @ result.loc.numpy()
    assert result.log_loss == pytest.approx(gaussian_loss(residual, joint), abs=1e-7)
    assert result.log_loss < fitted(frame, task="country/region").log_loss
    found = tb.certify(result, frame)
    assert (found.exact, found.tasks, len(found.per_task)) == (True, 36, 3)
    # A shop with no rows of its own is predicted from the rest of its region and country.
    new = ((frame.region == 2) & (frame.shop == 1)).to_numpy()
    gain = np.linalg.solve(joint[~new][:, ~new], joint[~new][:, new]).T
    guess = result.predict(frame[new], given=frame[~new], population=True)
    np.testing.assert_allclose(guess.mean, x[new] @ result.loc.numpy() + gain @ residual[~new])
    variance = (joint[new][:, new] - gain @ joint[~new][:, new]).diagonal()
    left = x[new] - gain @ x[~new]
    shared = (left @ np.linalg.inv(x.T @ np.linalg.solve(joint, x)) * left).sum(1)
    np.testing.assert_allclose(guess.deviation**2, variance + shared)


def test_a_hierarchical_prior_holds_the_levels_scales():
    frame = table()
    result = fitted(frame, task="region/shop", prior="hierarchical", covariance="diagonal")
    assert isinstance(result.prior, tb.HierarchicalGaussian)
    matrix = standardizer(frame)[0]
    for scales, level in zip(
        result.prior.scales[1:], result.level_covariances.values(), strict=True
    ):
        np.testing.assert_allclose(matrix @ np.diag(scales**2) @ matrix.T, level, atol=1e-9)


def test_the_fallback_is_a_mixture_that_caps_the_loss():
    frame = table(tasks=3, rows=(6, 9), scales=(0, 0, 0))
    result = fitted(frame, fallback=None)
    assert result.fallback == 1 / 4
    assert "fallback" in result.choices[-1]
    (matrix, offset), new = standardizer(frame), table(tasks=8, seed=3, scales=(3, 3, 3))
    wide = offset, 2.5**2 * matrix @ matrix.T
    for part, (loc, covariance) in zip(
        result.prior.components, (moments(result), wide), strict=True
    ):
        np.testing.assert_allclose(part.loc, loc)
        np.testing.assert_allclose(part.scale_tril @ part.scale_tril.T, covariance, atol=1e-9)
    for bound, task in zip(tb.certify(result, new).per_task, each(new), strict=True):
        tuned, plain = (linear_loss(*task, *p, result.noise) for p in (moments(result), wide))
        assert bound == pytest.approx(-np.logaddexp(np.log(0.75) - tuned, np.log(0.25) - plain))
    assert fitted(table(tasks=30), fallback=None).fallback == 0


def test_posterior_and_prediction_are_the_conjugate_ones():
    result, new = fitted(table()), table(tasks=5, seed=1)
    new = new.assign(shop=new.shop + 100)
    (loc, covariance), found = moments(result), result.posterior(new)
    doubt = np.linalg.inv(
        sum(
            x.T @ np.linalg.solve(x @ covariance @ x.T + result.noise**2 * np.eye(len(x)), x)
            for x, _ in each(table())
        )
    )
    assert found.names == [str(name) for name in new.shop.unique()]
    guess = result.predict(new.drop(columns="y"), given=new)
    for at, (x, y) in enumerate(each(new)):
        gain = (
            covariance
            @ x.T
            @ np.linalg.inv(x @ covariance @ x.T + result.noise**2 * np.eye(len(y)))
        )
        mean, width = loc + gain @ (y - x @ loc), covariance - gain @ x @ covariance
        np.testing.assert_allclose(found.mean[at], mean, rtol=1e-7)
        np.testing.assert_allclose(found.covariance[at], width, rtol=1e-6)
        rows = (new.shop == int(found.names[at])).to_numpy().copy()
        np.testing.assert_allclose(guess.mean[rows], x @ mean)
        left = x - x @ gain @ x
        variance = (x @ width * x).sum(1) + (left @ doubt * left).sum(1) + result.noise**2
        np.testing.assert_allclose(guess.deviation[rows] ** 2, variance)
    x = np.array([1, 55, 0.1])
    before = result.predict({"a": [55], "b": [0.1]})
    assert result.predict({"a": [55], "b": [0.1]}, given=new[:0]).mean == before.mean
    assert before.mean.item() == pytest.approx(x @ loc)
    assert before.deviation.item() ** 2 == pytest.approx(
        x @ (covariance + doubt) @ x + result.noise**2
    )


def test_a_mixtures_prediction_has_the_moments_of_its_certified_density(monkeypatch):
    # That density takes the shared effects as known.
    monkeypatch.setattr(tb.Fitted, "_mean_root", lambda self: None)
    frame = table(tasks=12, rows=(8, 14), spread=0.3)
    result = fitted(frame, noise="per-task", fallback=0.3)
    seen, asked = table(tasks=1, rows=(3, 4), seed=4), {"a": [60.0], "b": [0.2]}
    grid = np.linspace(-80, 120, 801)
    extended = [pd.concat([seen, pd.DataFrame(asked | {"y": y})]).assign(shop=y) for y in grid]
    losses = tb.certify(result, pd.concat(extended).drop(columns="region")).per_task.numpy()
    mass = np.exp(tb.certify(result, seen).log_loss - losses) * (grid[1] - grid[0])
    guess = result.predict(asked, given=seen.drop(columns="shop"))
    assert mass.sum() == pytest.approx(1, abs=1e-6)
    assert guess.mean.item() == pytest.approx(mass @ grid, rel=1e-6)
    assert guess.deviation.item() ** 2 == pytest.approx(mass @ (grid - mass @ grid) ** 2, rel=1e-4)


def test_coefficients_with_covariances_give_the_meta_analysis():
    random = np.random.default_rng(0)
    roots = random.normal(size=(40, 2, 3)) * [[0.3], [30]]
    errors, values = roots @ roots.swapaxes(1, 2), random.normal([1, 500], [1, 100], (40, 2))
    tasks = tb.Tasks.from_coefficients(values, covariances=errors, features=["p", "q"])
    result = tb.fit(tasks, tb.Linear(), covariance="full")

    def loss(loc, covariance):
        return sum(map(gaussian_loss, values - loc, errors + covariance))

    def free(p):
        factor = p[2:].reshape(2, 2) * [[1], [100]]
        return loss(p[:2] * [1, 100], factor @ factor.T)

    assert (result.features, result.noise) == (["p", "q"], None)
    assert result.log_loss == pytest.approx(loss(*moments(result)), abs=1e-8)
    assert result.log_loss == pytest.approx(
        optimize.minimize(free, [1, 5, 1, 0, 0, 1]).fun, abs=1e-5
    )
    one = tb.Tasks.from_coefficients([[2.0, 400]], standard_errors=[[1, 50]], features=["p", "q"])
    loc, covariance = moments(result)
    mean = loc + covariance @ np.linalg.solve(covariance + np.diag([1, 2500]), [2, 400] - loc)
    guess = result.predict({"task": [0, 9], "p": [1, 1], "q": [2, 2]}, one, population=True)
    np.testing.assert_allclose(guess.mean, [mean @ [1, 2], loc @ [1, 2]])


def test_units_do_not_matter():
    frame = table()
    plain = fitted(frame, covariance="diagonal")
    moved = frame.assign(a=frame.a * 1e9 + 1e13, b=frame.b * 1e-9, y=frame.y * 1e6)
    result = fitted(moved, covariance="diagonal")
    assert result.log_loss == pytest.approx(plain.log_loss + len(frame) * np.log(1e6), abs=1e-6)
    np.testing.assert_allclose(result.loc[1:], plain.loc[1:].numpy() * [1e-3, 1e15], rtol=1e-5)


def test_a_nearly_exact_fit_keeps_its_digits():
    frame = table(rows=(6, 9))
    random = np.random.default_rng(0)
    frame["y"] = random.normal(size=40)[frame.shop] * frame.b + 1e-6 * random.normal(
        size=len(frame)
    )
    result = fitted(frame)
    assert result.converged
    assert result.noise == pytest.approx(1e-6, rel=0.15)


def test_a_hierarchical_prior_is_no_mixture_of_whole_trees():
    options = {"task": "region/shop", "prior": "hierarchical", "covariance": "diagonal"}
    mixed, alone = (fitted(table(), fallback=weight, **options) for weight in (0.1, 0))
    assert mixed.prior.scales.equal(alone.prior.scales)


@pytest.mark.parametrize("stretch", [1e4, 1e8])
def test_a_posterior_far_sharper_than_the_prior(stretch):
    result, new = fitted(table()), table(tasks=1, rows=(30, 31), seed=1)
    new[["a", "b"]] *= stretch
    ((x, y),), (loc, covariance) = designs(new, "shop", "y", ["a", "b"]), moments(result)
    x, y, loc, covariance = (mpmath.matrix(a.tolist()) for a in (x, y, loc, covariance))
    with mpmath.workdps(60):
        sharp = (covariance**-1 + x.T * x / result.noise**2) ** -1
        mean = sharp * (covariance**-1 * loc + x.T * y / result.noise**2)
    found = result.posterior(new)
    np.testing.assert_allclose(found.covariance[0], np.array(sharp.tolist(), float), rtol=1e-6)
    np.testing.assert_allclose(found.mean[0], np.array(list(mean), float), rtol=1e-6)


@pytest.mark.parametrize("prior", ["gaussian", "student-t"])
def test_both_routes_to_a_posterior_agree_with_noise_per_task(prior, monkeypatch):
    frame = table(spread=0.5)
    result = fitted(frame, noise="per-task", prior=prior, covariance="diagonal")
    expected = result.posterior(frame)
    monkeypatch.setitem(exact._WELL_CONDITIONED, "bound", 0)
    found = result.posterior(frame)
    np.testing.assert_allclose(found.mean, expected.mean, rtol=1e-7)
    np.testing.assert_allclose(found.covariance, expected.covariance, rtol=1e-7, atol=1e-12)


def test_a_task_with_no_residual_is_not_called_exact():
    frame = table(spread=0.5)
    result = fitted(frame, noise="per-task")
    assert tb.certify(result, frame).exact
    assert not tb.certify(result, frame.assign(y=frame.a)).exact
