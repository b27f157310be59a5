"""Launchers, code pages, installs and torch's modes, as people have them."""

import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import typer
from torch.distributed.run import get_args_parser

import torchbounds as tb
from torchbounds.cli import COMMANDS, app, main

ROOT = Path(__file__).parents[1]
THETA = np.random.default_rng(0).laplace(size=(60, 4)).astype(np.float32)
BALL = tb.Design.ball(100, tb.Logistic())
JOB = ["w.npy", "--horizon", "100", "--likelihood", "logistic"]


@pytest.fixture(autouse=True)
def _weights(_seeded_in_a_scratch_folder):
    np.save("w.npy", THETA)


def python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, env=os.environ | environment
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("name", ["tune", "evaluate"])
def test_torchrun_lets_a_spelling_of_every_flag_through(name):
    def passes(flag):
        with contextlib.suppress(SystemExit):
            return get_args_parser().parse_args(["-m", "x", flag]).training_script_args == [flag]

    options = typer.main.get_command(app).commands[name].params
    assert [option.opts for option in options if not any(map(passes, option.opts))] == []


@pytest.mark.skipif(sys.platform != "linux", reason="as the other tests of ranks")
def test_under_the_real_torchrun():
    # With one rank and a file to meet in, nothing listens on a port.
    meeting = "--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--rdzv-endpoint=meet"
    printed = python(
        *("-m", "torch.distributed.run", *meeting, "--local-addr=127.0.0.1", "-m", "torchbounds"),
        *("tune", *JOB, "--location", "--run-dir", "r", "--json"),
        TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1",
    )
    assert json.loads(printed)["run"] == "r"
    np.testing.assert_allclose(tb.load_prior("r").loc, THETA.mean(0), atol=1e-5)


def test_output_in_a_legacy_code_page(monkeypatch):
    def printed(action):
        stream = io.TextIOWrapper(io.BytesIO(), "cp1252")
        monkeypatch.setattr(sys, "stdout", stream)
        try:
            action()
        except SystemExit as done:
            if done.code:
                raise
        stream.flush()
        return stream.buffer.getvalue().decode("cp1252")

    for name in COMMANDS:
        assert "--json" in printed(lambda name=name: main([name, "--help"]))
    ranked = printed(lambda: main(["tune", *JOB, "--prior", "gaussian,student-t", "--run", "θ"]))
    assert all(text in ranked for text in ("held-out rows", r"\u03b8"))
    assert "Mean bound" in printed(lambda: print(tb.evaluate(tb.Gaussian(1.0), THETA, BALL)))


def test_an_install_with_nowhere_to_cache_keeps_its_kernels():
    site = Path("site/torchbounds")
    shutil.copytree(ROOT / "torchbounds", site, ignore=shutil.ignore_patterns("__pycache__"))
    # Permissions do not stop root, but a file where a folder should be stops anyone.
    for blocked in site / "kernels/cpu/__pycache__", Path("home"):
        blocked.touch()
    code = "from torchbounds.kernels.cpu import tree_sums as t; print(t.__file__, t._add(1.0, 2.0))"
    places = {"HOME": "home", "XDG_CACHE_HOME": "home", "NUMBA_CACHE_DIR": "", "PYTHONPATH": "site"}
    file, total = python("-c", code, **places).rsplit(maxsplit=1)
    assert (Path(file).is_relative_to(site.resolve()), total) == (True, "3.0")


def correlated():
    return tb.MultivariateGaussian(torch.eye(4) + torch.ones(4, 4).tril() / 3)


def from_rows():
    rows = {"task": np.arange(60) // 10, "x": THETA[:, 0], "y": THETA[:, 1] > 0}
    fitted = tb.fit(
        tb.Tasks.from_frame(rows, task="task", target="y"),
        "logistic",
        covariance="scalar",
        max_steps=2,
    )
    return [tb.certify(fitted, rows).log_loss, *fitted.predict(rows, rows).mean.tolist()]


CALLS = {
    "evaluate a file": lambda: tb.evaluate(tb.Laplace(1.0), "w.npy", BALL, memory=3e3).mean,
    "evaluate draws": lambda: tb.evaluate(correlated(), tb.Sampler(correlated(), (9, 4)), BALL).max,
    "tune": lambda: tb.tune(correlated(), torch.tensor(THETA), BALL, max_steps=3).objective,
    "regret_bound": lambda: tb.regret_bound(correlated(), THETA, BALL).value,
    "sample": lambda: correlated().sample((5, 4), torch.Generator().manual_seed(0)),
    "fit": from_rows,
}
MODES = torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu", torch.bfloat16)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", CALLS)
def test_a_callers_mode_changes_nothing(name):
    found = []
    for mode in MODES:
        with mode():
            found.append(CALLS[name]())
    torch.testing.assert_close(found, [CALLS[name]()] * len(MODES), rtol=1e-12, atol=0)


def test_a_callers_chunks_are_made_in_the_callers_modes():
    def chunks():
        for chunk in torch.tensor(THETA).split(20):
            assert torch.is_inference_mode_enabled()
            assert (chunk @ chunk.T).dtype == torch.bfloat16
            yield chunk

    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        assert tb.evaluate(tb.Laplace(1.0), chunks(), BALL).rows == 60
