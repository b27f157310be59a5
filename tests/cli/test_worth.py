"""--inputs, and what the commands say that a result is worth."""

import math
from pathlib import Path

import numpy as np
import pytest
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

import torchbounds as tb
from tests.cli.running import run, run_json
from tests.events import read_events, series

RANDOM = np.random.default_rng(0)
THETA = 3 * RANDOM.normal(size=(40, 60))
X = RANDOM.normal(size=(40, 20, 2)) @ RANDOM.normal(size=(40, 2, 60)) / 11
LOGISTIC = ["w.npy", "--likelihood", "logistic"]


@pytest.fixture(autouse=True)
def _files(_seeded_in_a_scratch_folder):
    np.save("w.npy", THETA)
    np.save("x.npy", X)


@pytest.mark.parametrize("likelihood", [tb.Logistic(), tb.Poisson(), tb.Linear()])
def test_inputs_for_each_row_or_shared_and_in_a_table(capsys, likelihood):
    np.savetxt("x.csv", X[0], delimiter=",")
    for file, x in ("x.npy", X), ("x.csv", X[0]):
        found = run_json(
            capsys, "evaluate", "w.npy", "--likelihood", likelihood.name, "--inputs", file
        )
        design = tb.Design.from_inputs(x, likelihood)
        expected = tb.regret_bound(tb.Gaussian(1.0), THETA, design, method="tight").value
        assert found["mean"] == pytest.approx(expected.mean().item())
        assert found["assumptions"]["method"] == "tight"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--inputs", "x.npy", "--horizon", "5"], "leave out --horizon"),
        (["--inputs", "x.npy", "--out", "x.npy", "--overwrite"], "would overwrite the input"),
        (["--inputs", "narrow.npy"], "x has 3 features"),
        (["--inputs", "few.npy"], "do not broadcast"),
        (["--inputs", "nan.npy"], "nan.npy: x must be finite"),
        (["--likelihood", "poisson", "--horizon", "5"], "needs --inputs"),
    ],
)
def test_bad_inputs_are_refused_and_kept(capsys, flags, message):
    for name, x in ("narrow", X[..., :3]), ("few", X[:7]), ("nan", X * np.nan):
        np.save(f"{name}.npy", x)
    status, _, errors = run(capsys, "evaluate", *LOGISTIC, *flags)
    assert status == 2
    assert message in errors
    assert (np.load("x.npy") == X).all()


def test_mapped_inputs_are_never_overwritten():
    design = tb.Design.from_inputs(np.load("x.npy", mmap_mode="r"), tb.Logistic())
    with pytest.raises(ValueError, match="would overwrite the input"):
        tb.evaluate(tb.Gaussian(1.0), THETA, design, out="x.npy", overwrite=True)


@pytest.mark.parametrize("method", ["exact", "tight"])
def test_a_bound_that_does_not_beat_guessing_says_so_first(capsys, method):
    command = ["tune", *LOGISTIC, "--horizon", "20", "--method", method, "--run", "r", "--resume"]
    first = run(capsys, *command)[1].splitlines()[0]
    assert first.startswith("Verdict")
    assert all(words in first for words in ("better than guessing", "--inputs", "`fit`"))
    found = run_json(capsys, *command)
    assert found["guessing"] == pytest.approx(20 * math.log(2))
    assert found["beats_guessing"] is False
    page = Path(run_json(capsys, "report", "r")["report"]).read_text()
    assert "better than guessing" in page.split('class="alert">')[1].split("</p>")[0]
    assert "The guarantee</h2>" not in page
    assert "wider than the weights" in page


def test_the_inputs_make_it_beat_guessing_and_padding_does_not_count(capsys):
    np.save("x.npy", np.pad(X, [(0, 0), (0, 5), (0, 0)]).astype(np.float32))
    found = run_json(capsys, "tune", *LOGISTIC, "--inputs", "x.npy", "--run", "r")
    assert found["objective"] < found["guessing"] / 2
    assert found["guessing"] == pytest.approx(20 * math.log(2))
    assert (found["beats_guessing"], found["warnings"]) == (True, [])
    again = run_json(capsys, "evaluate", "w.npy", "--prior", "r")
    assert again["mean"] == pytest.approx(found["objective"])


def test_guessing_counts_classes_and_tasks():
    theta = THETA.reshape(40, 3, 20) / 100
    for prior, likelihood, expected in (
        (tb.Gaussian(1.0), tb.Softmax(), 50 * math.log(3)),
        (tb.HierarchicalGaussian([1.0, 1.0]), tb.Logistic(), 150 * math.log(2)),
        (tb.Gaussian(1.0), tb.Linear(), None),
    ):
        assert tb.tune(prior, theta, tb.Design.ball(50, likelihood)).guessing == pytest.approx(
            expected
        )


def test_a_ranking_says_whether_it_can_tell_families_apart(capsys):
    command = ["tune", "w.npy", "--likelihood", "linear", "--horizon", "1000", "--prior"]
    assert "cannot tell" in run(capsys, *command, "gaussian,student-t")[1]
    np.save("w.npy", THETA * (RANDOM.uniform(size=THETA.shape) < 0.1))
    verdict = run_json(capsys, *command, "gaussian,spike-and-slab", "--method", "exact")["verdict"]
    assert verdict.startswith("The best is spike-and-slab")


def test_a_grid_is_logged_by_its_axes_with_a_best_for_each_horizon():
    scales, horizons = [12.0, 3.0, 6.0], [100_000, 1]
    grid = {"horizon": horizons, "scale": scales}
    found = tb.evaluate(tb.Gaussian(1.0), THETA, tb.Design.ball(5, tb.Linear()), grid=grid, run="r")
    assert [best["parameters"] for best in found.best_by_horizon] == [
        {"scale": 6.0, "horizon": 1},
        {"scale": 3.0, "horizon": 100_000},
    ]
    assert "Best at horizon 100,000  scale = 3" in str(found)
    assert series("r", "values/scale") == list(enumerate(sorted(scales)))
    assert series("r", "values/best scale") == [(1, 6), (100_000, 3)]
    curve = [value for _, value in series("r", "bound/by scale at horizon 1")]
    assert curve == pytest.approx(found.mean[1, [1, 2, 0]].tolist())
    content = read_events("r").PluginTagToContent("hparams")["_hparams_/session_start_info"]
    settings = parse_session_start_info_plugin_data(content).hparams
    assert [settings[name].number_value for name in ("scale", "scale at horizon 1")] == [3, 6]
