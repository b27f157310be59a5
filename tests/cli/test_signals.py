"""Real signals, at chosen points of a job."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import torchbounds as tb
from tests.cli.running import run_json
from tests.events import series

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")

JOB = ["w.npy", "--horizon", "100", "--likelihood", "logistic", "--prior", "laplace"]
STEP = "torchbounds.optimize.checkpoint.SearchCheckpoint.step"
THETA = np.random.default_rng(0).laplace(size=(200, 16))


@pytest.fixture(autouse=True)
def _weights(_seeded_in_a_scratch_folder):
    np.save("w.npy", THETA)


def stop(command, how, function, call):
    script = Path(__file__).with_name("signalled.py")
    arguments = [how.name, function, str(call), *command, "--run", "r", "--resume"]
    done = subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True)
    assert done.returncode == (-how if how == signal.SIGKILL else 130), done.stderr
    assert not Path("r/result.json").exists()


def test_a_killed_tuning_resumes_to_the_same_answer(capsys):
    command = ["tune", *JOB, "--loc", "--objective", "max", "--max-steps", "20"]
    expected = run_json(capsys, *command, "--run", "whole")

    stop(command, signal.SIGINT, STEP, 6)
    early = tb.load_prior("r")
    stop(command, signal.SIGKILL, "os.fsync", 1)  # The next checkpoint is written, but not renamed.
    assert Path("r/.checkpoint.safetensors.partial").exists()
    stop(command, signal.SIGKILL, STEP, 12)
    stop(command, signal.SIGTERM, STEP, 18)

    design = tb.Design.ball(100, tb.Logistic())
    history = [value for _, value in series("whole", "objective")]
    for kept, steps in (early, 5), (tb.load_prior("r"), 17):
        worst = tb.regret_bound(kept, THETA, design).value.max().item()
        assert worst == pytest.approx(min(history[:steps]))
    assert run_json(capsys, *command, "--run", "r", "--resume") == expected | {"run": "r"}
    assert series("r", "objective") == series("whole", "objective")


def test_a_killed_evaluation_resumes_to_the_same_answer(capsys):
    command = ["evaluate", *JOB, "--memory", "20KB", "--out", "out.npy"]
    stop(command, signal.SIGKILL, "torchbounds.engine.checkpoint.EvaluationCheckpoint.end_round", 3)
    assert not Path("out.npy").exists()
    stop(command, signal.SIGKILL, "torchbounds.engine.outputs.Outputs.publish", 1)
    assert not Path("out.npy").exists()

    found = run_json(capsys, *command, "--run", "r", "--resume")
    expected = tb.regret_bound(tb.Laplace(1.0), THETA, tb.Design.ball(100, tb.Logistic())).value
    np.testing.assert_allclose(np.load("out.npy"), expected, rtol=1e-12)
    assert found["mean"] == pytest.approx(expected.mean().item(), rel=1e-12)
