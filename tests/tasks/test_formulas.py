"""Formulas: what they mean, against dense algebra and quadrature, and what they refuse."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats

import torchbounds as tb
from tests.cli.running import run, run_json
from tests.tasks.oracles import gaussian_loss
from tests.tasks.samples import table, tasks_of

CHEM97 = Path(__file__).parents[3] / "shared" / "data" / "chem97.csv"
pytestmark = pytest.mark.filterwarnings("ignore:the scale collapsed")


def shops(likelihood="linear", tasks=24):
    frame = table(likelihood, tasks, (3, 9))
    random = np.random.default_rng(1)
    return frame.assign(
        size=random.normal(size=tasks)[frame.shop],
        kind=random.choice(["x", "y", "z"], len(frame)),
        w=random.integers(1, 4, len(frame)),
    )


def fit(formula, frame, likelihood="linear", weights=None, error=None, **options):
    return tb.fit(tb.Tasks.from_formula(formula, frame, error, weights), likelihood, **options)


def column(result, key):
    return np.array([entry[key] for entry in result.coefficients.values()])


def generalized(y, x, covariance, reml):
    """The criterion at the best shared effects, those effects, and their standard errors."""
    information = x.T @ np.linalg.solve(covariance, x)
    effects = np.linalg.solve(information, x.T @ np.linalg.solve(covariance, y))
    loss = gaussian_loss(y - x @ effects, covariance)
    loss += reml * np.linalg.slogdet(information / (2 * np.pi))[1] / 2
    return loss, effects, np.sqrt(np.linalg.inv(information).diagonal())


def same(labels):
    return np.equal.outer(*[labels.to_numpy()] * 2)


LINEAR = {  # the shared columns, and the covariance of the rows given its parameters
    "y ~ a * size + (1 + b | shop)": (
        lambda f: [f.a * 0 + 1, f.a, f["size"], f.a * f["size"]],
        lambda f, p: (
            same(f.shop) * (np.outer(*[p[1] + p[2] * f.b] * 2) + np.outer(f.b, f.b) * p[3] ** 2)
        ),
    ),
    "y ~ 0 + a + (b || shop)": (
        lambda f: [f.a],
        lambda f, p: same(f.shop) * (p[1] ** 2 + np.outer(f.b, f.b) * p[2] ** 2),
    ),
    "y ~ log(a) + kind + (1 | region) + (0 + b | region:shop)": (
        lambda f: [f.a * 0 + 1, np.log(f.a), f.kind == "y", f.kind == "z"],
        lambda f, p: same(f.region) * p[1] ** 2 + same(f.shop) * np.outer(f.b, f.b) * p[2] ** 2,
    ),
}


@pytest.mark.parametrize("reml", [False, True])
@pytest.mark.parametrize("formula", LINEAR)
def test_linear_models_match_dense_algebra(formula, reml):
    frame, (columns, spread) = shops(), LINEAR[formula]
    x, y = np.array(columns(frame), float).T, (frame.y - frame.b).to_numpy()

    def solve(p, reml=reml):
        return generalized(y, x, spread(frame, p) + np.diag(p[0] ** 2 / frame.w), reml)

    best = optimize.minimize(lambda p: solve(p)[0], [3.0, 2.0, 2.0, 2.0]).x
    result = fit(f"{formula} + offset(b)", frame, weights="w", reml=reml)
    loss, effects, errors = solve(best, reml=False)
    assert (result.fallback, result.noise_spread, result.converged) == (0, 0, True)
    assert [result.log_loss, result.noise] == pytest.approx([loss, abs(best[0])], abs=1e-3)
    np.testing.assert_allclose(column(result, "estimate") / errors, effects / errors, atol=2e-3)
    np.testing.assert_allclose(column(result, "standard_error"), errors, rtol=2e-3)


@pytest.mark.parametrize("likelihood", ["logistic", "poisson"])
def test_counts_match_quadrature(likelihood):
    frame, random = shops(), np.random.default_rng(2)
    frame["n"] = random.integers(5, 15, len(frame))
    eta = -0.5 + 0.4 * frame["size"] + random.normal(0, 0.6, 24)[frame.shop]
    frame["k"] = random.binomial(frame.n, special.expit(eta))
    nodes, masses = special.roots_hermitenorm(61)
    k, n, x = (frame[name].to_numpy()[:, None] for name in ("k", "n", "size"))

    def loss(p):
        eta = p[0] + p[1] * x + p[2] * nodes
        rows = (
            stats.poisson(n * np.exp(eta))
            if likelihood == "poisson"
            else stats.binom(n, special.expit(eta))
        )
        tasks = np.eye(24)[frame.shop].T @ rows.logpmf(k).clip(-1e4)
        return -special.logsumexp(tasks, 1, masses / masses.sum()).sum()

    best, steps = optimize.minimize(loss, [-0.5, 0.3, 0.5]), 1e-3 * np.eye(3)
    hessian = [optimize.approx_fprime(best.x + h, loss, 1e-5) for h in [0 * steps[0], *steps]]
    errors = np.sqrt(np.linalg.inv((np.array(hessian[1:]) - hessian[0]) / 1e-3).diagonal()[:2])
    left = "k ~ offset(log(n)) +" if likelihood == "poisson" else "cbind(k, n - k) ~"
    result = fit(f"{left} size + (1 | shop)", frame, likelihood)
    assert 0 <= result.log_loss - best.fun < 0.1
    np.testing.assert_allclose(column(result, "estimate") / errors, best.x[:2] / errors, atol=0.03)
    np.testing.assert_allclose(column(result, "standard_error"), errors, rtol=0.02)
    if likelihood == "logistic":
        shares = fit(
            "p ~ size + (1 | shop)", frame.assign(p=(frame.k / frame.n).round(2)), likelihood, "n"
        )
        assert shares.log_loss == pytest.approx(result.log_loss)
    else:
        once, twice = (result.predict(frame.assign(n=n, shop=-1)).mean for n in (1, 2))
        np.testing.assert_allclose(twice, 2 * once)


def test_a_weight_repeats_a_row():
    frame, formula = shops("poisson"), "y ~ b + (1 | shop)"
    repeated = fit(formula, frame.loc[frame.index.repeat(frame.w)], "poisson")
    assert fit(formula, frame, "poisson", "w").log_loss == pytest.approx(repeated.log_loss)


def test_a_meta_analysis_from_the_command_line(capsys):
    frame = shops()[:20].assign(se=np.linspace(0.5, 4, 20))
    frame.to_csv("t.csv", index=False)
    x, y = np.c_[np.ones(20), frame.b], frame.y.to_numpy()

    def solve(spread):
        return generalized(y, x, np.diag(frame.se**2 + spread**2), True)

    best = optimize.minimize_scalar(lambda s: solve(s)[0], bounds=(0, 20))
    line = "t.csv --target y --features b --standard-error se --reml --run r"
    result = run_json(capsys, "fit", *line.split())
    found = [list(entry.values()) for entry in result["coefficients"].values()]
    np.testing.assert_allclose(np.transpose(found), solve(best.x)[1:], rtol=1e-4)
    spread = result["spreads"]["row"]["intercept"]
    assert (spread["estimate"], result["noise"]) == (pytest.approx(best.x, rel=1e-4), None)
    for end in "low", "high":
        assert 2 * (solve(spread[end])[0] - best.fun) == pytest.approx(3.84, abs=0.06)


@pytest.mark.skipif(not CHEM97.exists(), reason="the real table is not here")
def test_chem97_matches_lme4():
    result = fit("score ~ gcsescore * female + age + (1 + gcsescore | school)", CHEM97)
    errors = np.array([0.15338, 0.02390, 0.21303, 0.00380, 0.03360])
    effects = np.array([-10.06683, 2.54538, -2.35430, -0.03811, 0.25591])
    np.testing.assert_allclose(column(result, "estimate") / errors, effects / errors, atol=0.02)
    np.testing.assert_allclose(column(result, "standard_error"), errors, rtol=0.005)


@pytest.mark.parametrize(
    ("terms", "names"),
    [
        ("a * kind", "intercept a kind=y kind=z a:kind=y a:kind=z"),
        ("A + Kind", "intercept A Kind=y Kind=z"),
        ("kind - 1", "kind=x kind=y kind=z"),
        ("kind / b", "intercept kind=y kind=z kind=x:b kind=y:b kind=z:b"),
        ("(a + b + size)^2 - a:b", "intercept a b size a:size b:size"),
        ("factor(w) + I((a+1)^2)", "intercept factor(w)=2 factor(w)=3 I((a_+_1)^2)"),
        ("log(`my col`) + sqrt(yield) + x.y", "intercept log(my_col) sqrt(yield) x.y"),
    ],
)
def test_terms_are_coded_and_named_as_in_r(terms, names):
    frame = shops()
    frame = frame.assign(**{"my col": frame.a, "yield": frame.w, "x.y": frame.b})
    result = fit(f"y ~ (1 | shop) + {terms}", frame, max_steps=1000)
    assert [name.replace(" ", "_") for name in result.coefficients] == names.split()


def test_new_rows_are_scaled_as_the_past_were_after_loading():
    frame = shops()
    fit("log(y) ~ scale(a) * kind + (1 | shop)", frame, run="r")
    expected = fit("z ~ a * kind + (1 | shop)", frame.assign(z=np.log(frame.y)))
    loaded, some = tb.Fitted.load("r"), frame[frame.kind == "z"]
    found = loaded.predict(some.drop(columns="y"), frame).mean
    np.testing.assert_allclose(
        found, expected.predict(some, frame.assign(z=np.log(frame.y))).mean, 1e-5
    )
    document = json.loads(Path("r/prior.json").read_text())
    document["fit"]["formula"]["text"] = "y ~ open('made', 'w') + (1 | shop)"
    Path("r/prior.json").write_text(json.dumps(document))
    with pytest.raises(ValueError, match="not allowed"):
        tb.Fitted.load("r")
    assert not Path("made").exists()


@pytest.mark.parametrize("prior", ["gaussian", "laplace"])
def test_a_column_constant_within_tasks_becomes_a_covariate(prior):
    frame = shops()
    tasks = tasks_of(frame, features=["b", "size"])
    result = tb.fit(tasks, "linear", noise="pooled", fallback=0, prior=prior)
    assert "task covariate, with one effect for all tasks: 'size'" in " ".join(result.choices)
    assert not result.covariance[2].any()
    assert list(result.spreads["shop"]) == ["intercept", "b"]
    slopes = result.posterior(frame).mean[:, 2]
    np.testing.assert_allclose(slopes, result.coefficients["size"]["estimate"], rtol=1e-5)


def test_doubtful_models_are_warned_of():
    frame, options = shops(), {"covariance": "diagonal", "noise": "pooled"}
    with pytest.warns(UserWarning, match="yet given a slope for each: 'size'"):
        tb.fit(tasks_of(frame, features=["size"]), "linear", **options)
    with pytest.warns(UserWarning, match="'shop' and 'kind' look crossed"):
        tb.fit(tasks_of(frame, task="shop/kind", features=[]), "linear", **options)
    with pytest.warns(UserWarning, match="collinear"):
        result = fit("y ~ a + I(2 * a) + b + (1 | shop)", frame)
    assert [x is None for x in column(result, "standard_error")] == [False, True, True, False]


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ a + (1 | shop) + (1 | kind)", {}, "crossed.*lme4"),
        ("y ~ a", {}, "must name the tasks"),
        ("y + a", {}, "looks like"),
        ("y ~ a + (1 | shop", {}, "do not pair up"),
        ("y ~ a + 1 | shop", {}, "varying term looks like"),
        ("y ~ a b + (1 | shop)", {}, "cannot read the terms"),
        ("y ~ {a} + (1 | shop)", {}, "cannot read the terms"),
        ("y ~ y + (1 | shop)", {}, "both sides"),
        ("y ~ nothing + (1 | shop)", {}, "nothing"),
        ("y ~ poly(a, 2) + (1 | shop)", {}, "not allowed"),
        ("y ~ I(a[0]) + (1 | shop)", {}, "not allowed"),
        ("y ~ log(b) + (1 | shop)", {}, r"row \d+: log\(b\) is nan at b = -"),
        ("y ~ a:offset(b) + (1 | shop)", {}, "stand by itself"),
        ("y ~ (1 | shop) + (a | shop)", {}, "given once"),
        ("y ~ (a + b + size + w)^19 + (1 | shop)", {}, "too many terms"),
        ("cbind(y, w) ~ (1 | shop)", {}, "y must be a count"),
        ("cbind(w, w) ~ (1 | shop)", {}, "needs the logistic"),
        ("y ~ (1 | shop)", {"weights": "b"}, "b must be 0 or more"),
        ("y ~ (1 | shop)", {"error": "w", "noise": "pooled"}, "no noise to fit"),
        ("w ~ (1 | shop)", {"likelihood": "poisson", "reml": True}, "for linear models"),
        ("y ~ a + (a | shop)", {"prior": "laplace"}, "no correlations"),
    ],
)
def test_bad_formulas_are_refused(formula, options, message):
    with pytest.raises(ValueError, match=message):
        fit(formula, shops(), **options)


def test_the_whole_job_from_the_command_line(capsys):
    frame = shops().assign(shop=lambda f: "s" + f.shop.astype(str))
    frame.to_csv("t.csv", index=False)
    status, printed, _ = run(
        capsys, "fit", "t.csv", "--formula", "y ~ a + (1 | shop)", "--run", "r"
    )
    assert status == 0
    assert all(x in printed for x in ("Standard error", "-o-", "95% intervals held"))
    result = tb.Fitted.load("r")
    assert run(capsys, "posterior", "r", "t.csv", "--out", "p.parquet")[0] == 0
    pd.testing.assert_frame_equal(pd.read_parquet("p.parquet"), result.posterior(frame).to_frame())
    for flags in [], ["--population"]:
        run(capsys, "predict", "r", "t.csv", "--out", "new.csv", "--overwrite", *flags)
        expected = result.predict(frame, *([None, True] if flags else [frame]))
        np.testing.assert_allclose(pd.read_csv("new.csv")["mean"], expected.mean)
    assert (
        "warning"
        not in run(capsys, *["predict", "r", "t.csv", "--given", "t.csv", "--out", "g.csv"])[2]
    )
    found, expected = pd.read_csv("g.csv"), result.predict(frame, frame)
    assert list(found.shop) == list(frame.shop)
    np.testing.assert_allclose(found[["low", "high"]].T, np.stack(expected.interval()))
    for out, message in ("t.csv", "overwrite the input"), ("g.xls", "must end in"):
        assert message in run(capsys, "predict", "r", "t.csv", "--out", out)[2]
