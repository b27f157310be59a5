"""Two real ranks under gloo against one process."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.cli.running import run_json
from tests.events import series

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
COMMON = ["--horizon", "100", "--likelihood", "linear", "--json"]


def two_ranks(*commands):
    arguments = [
        sys.executable,
        str(Path(__file__).with_name("rank.py")),
        Path("meet").resolve(),
        json.dumps(commands),
    ]
    shared = os.environ | {"WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen(arguments, env=shared | {"RANK": str(r)}, **pipes) for r in (0, 1)]
    try:
        return [(*rank.communicate(timeout=240), rank.returncode) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def test_two_ranks_equal_one_process(capsys):
    theta = np.random.default_rng(0).standard_t(5, (101, 6))
    np.save("uneven.npy", theta)
    np.save("one.npy", theta[:1])  # Rank 1 has no rows.
    commands = [
        [
            "evaluate",
            "uneven.npy",
            "--prior",
            "laplace",
            "--memory",
            "5KB",
            "--out",
            "out.npy",
            "--overwrite",
            "--run",
            "e",
        ],
        ["evaluate", "one.npy", "--grid", "scale=0.1:10:5"],
        ["evaluate", "--sample", "laplace", "--shape", "1001,3"],
        ["tune", "uneven.npy", "--prior", "student-t", "--run", "t"],
        ["tune", "uneven.npy", "--prior", "laplace", "--objective", "cvar:0.1", "--memory", "3KB"],
        ["tune", "uneven.npy", "--objective", "max"],
        ["tune", "one.npy", "--objective", "cvar:0.5"],
        ["tune", "uneven.npy", "--prior", "gaussian,laplace"],
    ]
    (printed, errors, status), (silent, other_errors, other_status) = two_ranks(
        *(c + COMMON for c in commands)
    )
    assert (status, other_status, silent) == (0, 0, ""), errors + other_errors
    assert (errors.count("device: "), other_errors.count("device: ")) == (len(commands), 0)
    # One that outlived Python would abort the finished job, now and then.
    assert re.search(r"workers: [1-9]\ngloo workers: 0\n$", other_errors), other_errors
    shared_out, steps = np.load("out.npy"), [step for step, _ in series("t", "objective")]
    assert steps == list(range(len(steps)))
    assert len(list(Path("runs").iterdir())) == 4
    for command, line in zip(commands, printed.splitlines(), strict=True):
        alone = run_json(
            capsys, *(word + "1" if word in "et" else word for word in command + COMMON)
        )
        found = json.loads(line)
        for key in {
            "rows",
            "mean",
            "max",
            "cvar",
            "quantiles",
            "objective",
            "converged",
        } & alone.keys():
            assert found[key] == pytest.approx(alone[key], rel=1e-8), (command, key)
        assert [w["row"] for w in found.get("worst", [])] == [
            w["row"] for w in alone.get("worst", [])
        ]
        for one, other in zip(found.get("ranking", []), alone.get("ranking", []), strict=True):
            assert one["standard_error"] == pytest.approx(other["standard_error"], rel=1e-5)
    np.testing.assert_allclose(shared_out, np.load("out.npy"), rtol=1e-12)


@pytest.mark.parametrize("command", ["tune", "evaluate"])
def test_a_rank_that_fails_ends_the_job(command):
    theta = np.ones((10, 3))
    theta[8, 1] = np.nan
    np.save("bad.npy", theta)
    first, second = two_ranks([command, "bad.npy", *COMMON])
    assert "bad.npy: row 8 holds nan" in second[1]
    assert "another rank failed" in first[1]
    assert (first[0], first[2], second[2]) == ("", 1, 2)
    assert all(errors.endswith("gloo workers: 0\n") for _, errors, _ in (first, second))
