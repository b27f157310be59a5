"""One job to a run folder."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import torchbounds as tb
from tests.cli.running import run, run_json
from torchbounds.runs.lock import locked

THETA = np.random.default_rng(0).laplace(size=(30, 4))
BALL = tb.Design.ball(100, tb.Logistic())
HOLD = "from torchbounds.runs.lock import locked\nwith locked('r'): print(flush=True); input()"


@pytest.fixture
def holder():
    """Another process, which holds the finished run r."""
    tb.tune(tb.Gaussian(1.0), THETA, BALL, run="r")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD], **pipes) as process:
        assert process.stdout.readline()
        yield process
        process.kill()


def contents():
    return {path: path.read_bytes() for path in Path("r").iterdir()}


def test_commands_are_refused_before_they_read_anything(holder, capsys):
    before = contents()
    for name in "tune", "evaluate", "fit", "compare":
        status, _, errors = run(capsys, name, "absent.csv", "--run", "r")
        assert (status, errors[:34]) == (2, "error: r is in use by another job;")
    assert "in use" in run(capsys, "audit", "r/prior.json")[2]
    assert contents() == before
    assert "code" in run_json(capsys, "export", "r", "--to", "torch")


def test_a_killed_process_holds_nothing(holder):
    with pytest.raises(ValueError, match="in use"):
        tb.tune(tb.Gaussian(1.0), THETA, BALL, run="r", resume=True)
    holder.kill()
    holder.wait()
    assert tb.tune(tb.Gaussian(1.0), THETA, BALL, run="r", resume=True).converged
    assert not list(Path("r").glob(".*"))


def fit(*, progress=None, **options):
    rows = {"task": np.arange(30) // 5, "y": THETA[:, 0]}
    tasks, model = tb.Tasks.from_frame(rows, task="task", target="y"), {"covariance": "scalar"}
    return tb.fit(tasks, "linear", noise="pooled", progress=progress, **model, **options)


JOBS = {
    "tune": lambda **options: tb.tune(tb.Gaussian(1.0), THETA, BALL, **options),
    "evaluate": lambda **options: tb.evaluate(tb.Gaussian(1.0), THETA, BALL, **options),
    "fit": fit,
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", JOBS)
def test_a_job_holds_its_folder_while_it_runs(name):
    refusals = []

    def intrude(*_):
        with ThreadPoolExecutor(1) as other:
            refusals.append(other.submit(JOBS[name], run="r", resume=True).exception())

    JOBS[name](run="r", progress=intrude)
    assert {"in use" in str(error) for error in refusals} == {True}
    with ThreadPoolExecutor(1) as other:
        assert other.submit(JOBS[name], run="r", resume=True).result().rows == 30


def test_a_refused_job_leaves_no_folder():
    with pytest.raises(ValueError, match="finite"):
        tb.tune(tb.Gaussian(1.0), THETA * np.nan, BALL, run="new/inner")
    assert not list(Path().iterdir())


def test_a_read_only_run_takes_no_lock(monkeypatch):
    Path("r").mkdir()
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write anywhere
    with locked("r"):
        assert not list(Path("r").iterdir())
