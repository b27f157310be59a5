import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import torchbounds as tb
from tests.cli.running import run, run_json
from tests.events import series
from torchbounds.cli import COMMANDS

DESIGN = ["--horizon", "100", "--likelihood", "logistic"]
BALL = tb.Design.ball(100, tb.Logistic())
THETA = np.random.default_rng(0).laplace(size=(200, 16))


@pytest.fixture(autouse=True)
def _weights(_seeded_in_a_scratch_folder):
    np.save("w.npy", THETA)


def test_help_does_not_import_torch():
    code = (
        "import sys, torchbounds.cli as c\n"
        "for n in c.COMMANDS: c.app([n, '--help'], standalone_mode=False)\n"
    )
    done = subprocess.run(
        [sys.executable, "-c", code + "sys.exit('torch' in sys.modules)"], capture_output=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(b"Usage:") == len(COMMANDS)


def test_the_example_and_its_summary(capsys):
    status, printed, _ = run(capsys, "tune", "--prior", "laplace")
    (folder,) = Path("runs").iterdir()
    assert status == 0
    assert repr(tb.load_prior(folder)) in printed
    for words in (
        "Bound before",
        "Bound after",
        "1,800 rows",
        "logistic regression; at most 200 examples",
        "norm at most 1",
    ):
        assert words in printed


def test_tune_then_evaluate_with_the_runs_assumptions(capsys):
    flags = [
        "--prior",
        "student-t",
        "--set",
        "df=7",
        "--freeze",
        "df",
        "--loc",
        "--per-feature",
        "--method",
        "closed",
    ]
    tuned = run_json(capsys, "tune", "w.npy", *DESIGN, *flags, "--run", "r")
    expected = tb.tune(
        tb.StudentT(7, np.ones(16), np.zeros(16)), THETA, BALL, freeze="df", method="closed"
    )
    assert (tuned["rows"], tuned["converged"], tuned["prior"]["family"]) == (200, True, "student-t")
    assert tuned["prior"]["parameters"]["scale"] == pytest.approx(expected.prior.scale.tolist())
    assert run_json(capsys, "evaluate", "w.npy", "--prior", "r")["mean"] == pytest.approx(
        expected.objective
    )
    assert run_json(capsys, "tune", "w.npy", *DESIGN, *flags, "--run", "r", "--resume") == tuned
    assert run_json(capsys, "tune", "--run", "r", "--resume") == tuned


def test_a_hierarchy_with_groups_and_a_horizon_for_each_task(capsys):
    np.save("tasks.npy", THETA.reshape(200, 4, 4))
    flags = [
        "--prior",
        "hierarchical",
        "--groups",
        "a,a,b,a",
        "--set",
        "scales=1,0.5,2",
        "--noise",
        "2",
    ]
    found = run_json(
        capsys, "evaluate", "tasks.npy", *flags, "--horizon", "5,0,9,3", "--likelihood", "linear"
    )
    prior, design = (
        tb.HierarchicalGaussian([1, 0.5, 2], [list("aaba")]),
        tb.Design.ball([[5], [0], [9], [3]], tb.Linear(2)),
    )
    assert found["mean"] == pytest.approx(
        tb.regret_bound(prior, THETA.reshape(200, 4, 4), design).value.mean()
    )


def test_a_grid_finds_the_best_setting(capsys):
    found = run_json(capsys, "evaluate", "w.npy", *DESIGN, "--grid", "scale=0.1:10:64")
    scales = np.geomspace(0.1, 10, 64)
    means = tb.regret_bound(tb.Gaussian(scales[:, None, None]), THETA, BALL).value.mean(1)
    assert found["mean"] == pytest.approx(means.tolist())
    assert found["best"]["parameters"] == pytest.approx({"scale": scales[means.argmin()]})
    assert (
        "edge of the grid" in run(capsys, "evaluate", "w.npy", *DESIGN, "--grid", "scale=5:10:4")[1]
    )


def test_families_are_ranked_on_rows_they_were_not_tuned_on(capsys):
    from torchbounds.tuning.ranking import held_out_rows

    found = run_json(
        capsys,
        "tune",
        "w.npy",
        *DESIGN[2:],
        "--horizon",
        "1e5",
        "--prior",
        "gaussian",
        "--prior",
        "laplace",
        "--run",
        "r",
    )
    held, design = held_out_rows(200, 0.2, 0).numpy(), tb.Design.ball(1e5, tb.Logistic())
    assert [entry["name"] for entry in found["ranking"]] == ["laplace", "gaussian"]
    values = [
        tb.regret_bound(tb.tune(kind(1.0), THETA[~held], design).prior, THETA[held], design).value
        for kind in (tb.Laplace, tb.Gaussian)
    ]
    assert [entry["held_out"] for entry in found["ranking"]] == pytest.approx(
        [v.mean().item() for v in values]
    )
    assert found["ranking"][1]["standard_error"] == pytest.approx(
        (values[1] - values[0]).std().item() / 40**0.5, rel=1e-5
    )
    assert tb.load_prior("r").family == "laplace"
    assert len(series("r/gaussian", "objective")) > 2


def test_audit_reports_and_can_fail(capsys):
    run_json(
        capsys,
        "tune",
        "w.npy",
        "--horizon",
        "50",
        "--likelihood",
        "linear",
        "--prior",
        "laplace",
        "--run",
        "r",
    )
    found = run_json(capsys, "audit", "r")
    assert found["violations"] == 0
    assert 0.99 < found["tightness"] <= 1 + 1e-7
    assert Path("r/audit.png").read_bytes().startswith(b"\x89PNG")
    status, printed, _ = run(capsys, "audit", "r", "--as-printed", "--json")
    assert (status, json.loads(printed)["violations"] > 0) == (1, True)


@pytest.mark.parametrize("command", ["tune", "evaluate"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nan.npy", *DESIGN], "nan.npy: row 17 holds nan"),
        (["empty.npy", *DESIGN], "empty.npy"),
        (["cut.npy", *DESIGN], "cut.npy is truncated"),
        (["missing.npy", *DESIGN], "missing.npy"),
        (["w.npy"], "--horizon and --likelihood must be given"),
        (["w.npy", *DESIGN, "--set", "scale=-1"], "scale must be positive"),
        (["w.npy", *DESIGN, "--set", "scale=1,2"], "w.npy: these shapes do not broadcast"),
        (["w.npy", *DESIGN, "--set", "scal=1"], "Did you mean scale?"),
        (["w.npy", *DESIGN, "--set", "scale"], "NAME=VALUE"),
        (["w.npy", *DESIGN, "--prior", "lapalce"], "Did you mean laplace?"),
        (["w.npy", *DESIGN, "--noise", "2"], "--noise is for --likelihood linear"),
        (["w.npy", *DESIGN, "--objective", "median"], "objective must be"),
        (["w.npy", *DESIGN, "--memory", "lots"], "--memory must be"),
        (["w.npy", *DESIGN, "--device", "abacus"], "device must be"),
        (["w.npy", *DESIGN, "--run", "w.npy"], "is a file"),
        (["w.npy", "--horizon", "-5", "--likelihood", "linear"], "horizon must be"),
        (["--sample", "laplace", *DESIGN], "--shape"),
    ],
)
def test_bad_input_exits_with_2_and_leaves_no_run(capsys, command, arguments, message):
    np.save("nan.npy", np.where(np.arange(200)[:, None] == 17, np.nan, THETA))
    Path("empty.npy").touch()
    Path("cut.npy").write_bytes(Path("w.npy").read_bytes()[:-9])
    status, printed, errors = run(capsys, command, *arguments, "--json")
    assert (status, printed) == (2, "")
    assert message in errors
    assert not list(Path().glob("runs/*"))


def test_an_enormous_grid_is_refused_before_it_is_built(capsys):
    status, _, errors = run(capsys, "evaluate", "w.npy", *DESIGN, "--grid", "scale=1:2:1e15")
    assert (status, "the limit is" in errors) == (2, True)


@pytest.mark.parametrize("flags", [[], ["--grid", "horizon=100,10", "--grid", "scale=1,2"]])
def test_resume_alone_prints_a_finished_evaluation(capsys, flags):
    command = ["evaluate", "w.npy", *DESIGN, *flags, "--run", "r", "--resume"]
    expected, printed = run_json(capsys, *command), run(capsys, *command)[1]
    Path("w.npy").unlink()
    assert run_json(capsys, "evaluate", "--run", "r", "--resume") == expected
    assert run(capsys, "evaluate", "--run", "r", "--resume")[:2] == (0, printed)
    assert f"at most {10 if flags else 100} examples" in printed
