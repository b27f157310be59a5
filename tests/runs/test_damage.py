"""A damaged run file is named, with exit status 2."""

import errno
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import torchbounds as tb
from tests.cli.running import run
from torchbounds.cli import main
from torchbounds.runs.events import Events

JOB = ["--sample", "laplace", "--shape", "20,3", "--horizon", "9", "--likelihood", "logistic"]
COMMANDS = {
    "tune": ["tune", *JOB],
    "rank": ["tune", *JOB, "--prior", "gaussian,student-t", "--method", "closed"],
    "evaluate": ["evaluate", *JOB],
    "grid": ["evaluate", *JOB, "--grid", "scale=1,2"],
    "fit": ["fit", "--covariance", "scalar", "--noise", "pooled"],
}
CHECKPOINT = Path("r/checkpoint.safetensors")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for name, command in COMMANDS.items():
        with pytest.raises(SystemExit, match="0"):
            main([*command, "--run", str(folder / name)])
    return folder


def assert_named(capsys, file, *command):
    status, _, errors = run(capsys, *command)
    assert (status, str(file) in errors) == (2, True), (command, errors)


@pytest.mark.parametrize("kind", COMMANDS)
@pytest.mark.parametrize("name", ["result.json", "prior.json", "settings.json"])
def test_a_json_file(runs, capsys, kind, name):
    shutil.copytree(runs / kind, "r")
    path, command = Path("r", name), COMMANDS[kind]
    whole = json.loads(path.read_text())
    key = {"result.json": "rows", "prior.json": "assumptions", "settings.json": "command"}[name]
    for damaged in {}, {"format": 1}, [], whole | {key: None}:
        path.write_text(json.dumps(damaged))
        assert_named(capsys, path, command[0], "--run", "r", "--resume")
        assert_named(capsys, path, "report", "r")
    path.write_bytes(bytes(100))
    assert_named(capsys, path, *command, "--run", "r", "--resume")


def test_the_fault_is_located(runs, capsys):
    shutil.copytree(runs / "rank", "r")
    path = Path("r/gaussian/result.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"boundary": [7]}))
    assert_named(capsys, f"{path} is damaged: boundary[0] cannot be 7", "report", "r")


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("tune", {"prior": {"family": "gaussian", "parameters": {}}}),
        ("rank", {"ranking": []}),
        ("grid", {"max": [1.0]}),
        ("fit", {"coefficients": {"intercept": {}}}),
    ],
)
def test_a_result_that_only_looks_whole(runs, capsys, kind, change):
    shutil.copytree(runs / kind, "r")
    path = Path("r/result.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert_named(capsys, path, COMMANDS[kind][0], "--run", "r", "--resume")


def rewritten(data, change):
    """As a version that kept no digest would have written it."""
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    notes, tensors = {"facts": header["__metadata__"]["facts"]}, safetensors.torch.load(data)
    return safetensors.torch.save(*change(tensors, notes))


def with_zeros_for_numbers(data):
    start = 8 + int.from_bytes(data[:8], "little")
    return data[:start] + bytes(len(data) - start)


DAMAGES = {
    "zeroed": lambda data: bytes(len(data)),
    "its numbers zeroed": with_zeros_for_numbers,
    "empty": lambda data: b"",
    "cut short": lambda data: data[:-9],
    "no metadata": lambda data: rewritten(data, lambda tensors, _: (tensors, None)),
    "no facts": lambda data: rewritten(data, lambda tensors, _: (tensors, {"facts": "{}"})),
    "other tensors": lambda data: rewritten(data, lambda _, notes: ({"x": torch.ones(1)}, notes)),
}


@pytest.mark.parametrize("kind", ["tune", "evaluate", "fit"])
def test_a_checkpoint(runs, capsys, kind):
    shutil.copytree(runs / kind, "r")
    expected, data = json.loads(Path("r/result.json").read_text()), CHECKPOINT.read_bytes()
    Path("r/result.json").unlink()
    for damage in DAMAGES.values():
        CHECKPOINT.write_bytes(damage(data))
        assert_named(capsys, CHECKPOINT, *COMMANDS[kind], "--run", "r", "--resume")
    CHECKPOINT.unlink()  # as the message advises
    assert run(capsys, *COMMANDS[kind], "--run", "r", "--resume")[0] == 0
    assert json.loads(Path("r/result.json").read_text()) | {"run": 0} == expected | {"run": 0}


@pytest.mark.parametrize("kept", [0, 20, 140])
def test_stored_inputs(capsys, kept):
    design = tb.Design.from_inputs(np.ones((5, 3)), tb.Linear())
    tb.evaluate(tb.Gaussian(1.0), np.ones((2, 3)), design, run="r")
    path = Path("r/inputs.npy")
    path.write_bytes(path.read_bytes()[:kept])
    assert_named(capsys, path, "evaluate", *JOB[:4], "--prior", "r")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_names_the_events(monkeypatch):
    opened = Path.open
    monkeypatch.setattr(Path, "open", lambda _, mode: opened(Path("/dev/full"), mode))
    with pytest.raises(OSError, match=r"events\.out\.tfevents") as caught:
        Events(Path(), "job")
    assert caught.value.errno == errno.ENOSPC
