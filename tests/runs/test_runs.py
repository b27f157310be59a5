import errno
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import torchbounds as tb
from tests.events import read_events, series
from tests.families import ALL, row_shape
from torchbounds.runs import stored
from torchbounds.tuning.objective import BoundObjective

BALL = tb.Design.ball(200, tb.Logistic())
THETA = tb.StudentT(6.0, 0.7).sample((80, 4), torch.Generator().manual_seed(0))
FIXTURES = Path(__file__).parent / "format1"


def tune(prior=None, theta=THETA, design=BALL, **options):
    return tb.tune(prior or tb.StudentT(3.0, 2.0), theta, design, **{"run": "run"} | options)


def stop_at(last):
    def progress(step, _):
        if step == last:
            raise KeyboardInterrupt

    return progress


def test_what_tensorboard_shows():
    tuned = tune(phi="learned")
    events = read_events("run")
    assert {"objective/kl", "objective/variance", "prior/df", "search/gradient_norm"} < set(
        events.Tags()["scalars"]
    )
    assert set(events.Tags()["histograms"]) == {"rows/bound", "rows/phi"}
    assert min(events.Tags()["scalars"] + events.Tags()["histograms"]) == "objective"
    assert events.Histograms("rows/bound")[-1].histogram_value.sum / 80 == pytest.approx(
        tuned.objective
    )
    assert "_hparams_/session_start_info" in events.PluginTagToContent("hparams")
    objective, distance = series("run", "objective"), series("run", "phi/distance")
    assert [step for step, _ in objective] == list(range(len(objective)))
    assert (objective[0][1], objective[-1][1]) == pytest.approx((tuned.initial, tuned.objective))
    assert series("run", "prior/scale")[-1][1] == pytest.approx(tuned.prior.scale.item())
    assert distance[0][1] > 0.3 > 1e-5 > distance[-1][1]
    assert not [path for path in Path("run").iterdir() if path.is_dir()]


@pytest.mark.parametrize("name", ALL)
def test_every_family_survives_prior_json(name):
    prior = ALL[name]
    theta = torch.randn(3, *row_shape(prior), dtype=torch.float64)
    expected = tb.evaluate(prior, theta, BALL, run="run").mean
    assert json.loads(Path("run/prior.json").read_text())["format"] == 1
    assert_close(tb.regret_bound(tb.load_prior("run"), theta, BALL).value.mean(), expected)


@pytest.mark.parametrize(
    "design",
    [
        tb.Design.from_inputs(torch.ones(5, 3), tb.Smooth(0.3, extras=1)),
        tb.Design.ball(torch.arange(80.0)[:, None], tb.Linear(2.0), radius=3.0),
    ],
)
def test_the_design_is_stored_whole(design):
    tuned, saved = tune(design=design), stored.Stored.read("run")
    assert tb.regret_bound(saved.prior, THETA, saved.design()).value.mean().item() == pytest.approx(
        tuned.objective
    )


@pytest.mark.parametrize("objective", ["mean", "cvar:0.2"])
def test_ctrl_c_keeps_the_best_prior_and_resume_repeats_no_work(objective, monkeypatch):
    calls, inner = [], BoundObjective.__call__
    monkeypatch.setattr(
        BoundObjective, "__call__", lambda *a, **k: calls.append(1) or inner(*a, **k)
    )
    whole, all_calls = tune(run="whole", objective=objective), len(calls)
    with pytest.raises(KeyboardInterrupt) as caught:
        tune(progress=stop_at(4), objective=objective)
    assert tb.load_prior("run").scale == caught.value.prior.scale != 2
    with pytest.raises(ValueError, match="an unfinished run"):
        tune(objective=objective)
    resumed = tune(resume=True, objective=objective)
    assert len(calls) <= 2 * all_calls
    assert (resumed.objective, resumed.prior.df) == (whole.objective, whole.prior.df)
    assert series("run", "objective") == series("whole", "objective")


def test_a_finished_run_is_kept():
    first = tune()
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    with pytest.raises(ValueError, match="a finished run"):
        tune()
    again = tune(resume=True)
    assert (again.objective, again.prior.df, again.message) == (
        first.objective,
        first.prior.df,
        first.message,
    )
    assert before == {path: path.read_bytes() for path in Path("run").iterdir()}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"theta": THETA.flip(0)}, "different data"),
        ({"theta": THETA.flip(1)}, "different data"),
        ({"theta": -THETA}, "different data"),
        ({"theta": THETA[:-1]}, "different data"),
        ({"design": tb.Design.ball(201, tb.Logistic())}, "horizon was 200.0 and is now 201.0"),
        ({"method": "closed"}, "method was"),
        ({"freeze": "df"}, "moving was"),
        ({"weights": torch.rand(80)}, "weights was"),
    ],
)
def test_resuming_something_else_is_refused(change, message):
    with pytest.raises(KeyboardInterrupt):
        tune(progress=stop_at(2))
    with pytest.raises(ValueError, match=message):
        tune(resume=True, **change)


@pytest.mark.parametrize("allowed", range(4))
def test_a_full_disk_leaves_nothing_that_looks_whole(allowed, monkeypatch):
    expected, room = tune(run=None), iter(range(allowed))

    def fsync(_):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(OSError, match="No space"):
            tune()
    assert not Path("run/result.json").exists()
    assert all(json.loads(path.read_text()) for path in Path("run").glob("*.json"))
    assert not list(Path("run").glob(".*"))
    assert tune(resume=True).objective == expected.objective


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid JSON"),
        ('{"format": 2}', "has format 2"),
        ('{"format": 1}', "lacks the key"),
        ('{"format": 1, "family": "gaussian", "parameters": {"scale": -1}}', "scale must be"),
        ('{"format": 1, "family": "mine", "parameters": {}}', "import the module"),
    ],
)
def test_a_damaged_prior_json_is_named(text, message):
    Path("prior.json").write_text(text)
    with pytest.raises(ValueError, match=f"prior.json.*{message}"):
        tb.load_prior(".")


def test_format_1_runs_keep_opening():
    shutil.copytree(FIXTURES, "old")
    theta = np.load("old/theta.npy")
    expected = tune(theta=theta, run=None)
    assert_close(tb.load_prior("old/finished").df, expected.prior.df, rtol=1e-5, atol=0)
    for run in "old/finished", "old/interrupted":
        assert tune(theta=theta, run=run, resume=True).objective == pytest.approx(
            expected.objective
        )
    evaluation = tb.evaluate(tb.Laplace(1.0), theta, BALL, run="old/evaluated", resume=True)
    assert_close(evaluation.mean, tb.regret_bound(tb.Laplace(1.0), theta, BALL).value.mean())


def test_results_print_well_and_names_stay_text():
    for result in (
        tune(),
        tb.evaluate(tb.Laplace(1.0), THETA, BALL),
        tb.evaluate(tb.Laplace(1.0), THETA, BALL, grid={"scale": [1, 2]}),
    ):
        assert re.search("Assumptions +logistic regression; at most 200 examples", str(result))
    rows = {"<b>x": THETA[:, 0].numpy(), "y": THETA[:, 1].numpy(), "task": np.arange(80) // 10}
    tasks, options = (
        tb.Tasks.from_frame(rows, task="task", target="y"),
        {"covariance": "scalar", "noise": "pooled"},
    )
    with torch.inference_mode():
        fitted, compared = (
            tb.fit(tasks, tb.Linear(), **options),
            tb.compare(tasks, tb.Linear(), folds=2, **options),
        )
    assert ">&lt;b&gt;x</th>" in fitted._repr_html_()
    assert compared.verdict in str(compared)
