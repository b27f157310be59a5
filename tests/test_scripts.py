"""The scripts, at small sizes. Nothing here judges a time."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.events import series

SCRIPTS = Path(__file__).parents[1] / "scripts"


def run(name, *arguments):
    done = subprocess.run(
        [sys.executable, SCRIPTS / name, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_network_learns_phi():
    report = json.loads(run("regress_phi.py", "--prior", "laplace", "--steps", "300", "--run", "r"))
    errors = series("r/laplace", "held_out/log_phi_error")
    assert errors[-1][1] < errors[0][1] / 10
    assert 0 < report["laplace"]["share_of_bound_given_away"] < 0.01


def test_the_worked_certificate_improves_and_holds():
    found = json.loads(run("certify_classifier.py"))
    assert found["test_error"] < found["certificate"] < found["certificate_before"]


def test_the_table_of_methods_is_current_and_ordered():
    table = run("compare_priors.py", "--out", "picture.png")
    assert table in (SCRIPTS.parent / "docs" / "which-prior.md").read_text()
    for line in table.splitlines()[2:]:
        values = [float(cell) for cell in line.strip("| ").split("|")[-4:]]
        assert values == sorted(values, reverse=True)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_benchmark_runs():
    sections = ["closed", "tight", "memory", "growth", "bandwidth", "correlated", "csv"]
    printed = run("benchmark.py", "--shrink", "512", *sections)
    assert all(f"## {name}" in printed for name in sections)


@pytest.mark.skipif(sys.platform == "win32", reason="needs bash")
def test_the_check_for_a_gpu_is_rehearsed(tmp_path):
    command = [SCRIPTS / "gpu_check.sh", "--device", "cpu", "--out", tmp_path / "table.md"]
    environment = os.environ | {"PYTHON": sys.executable}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    table = (tmp_path / "table.md").read_text(encoding="utf-8")
    assert all(x in table for x in ("Parity", "Capture", "torch.compile", "CUDA graph", "Tuning"))
    assert "not run" not in table
