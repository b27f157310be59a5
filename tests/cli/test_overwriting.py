"""Nothing that the user had is replaced or deleted, unless they ask. An input never is."""

import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch

import torchbounds as tb
from tests.cli.running import run
from tests.tasks.samples import fitted, table

FIT = Path(__file__).parents[1] / "tasks" / "format_1_with_draws"
THETA = np.random.default_rng(0).normal(size=(300, 4))
BALL, JOB = tb.Design.ball(100, tb.Linear()), ["--horizon", "100", "--likelihood", "linear"]
BOUNDS = (THETA**2).sum(1) / 2 + 2 * np.log1p(100 / 4)  # under N(0, 1)


def everything():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_refused(capsys, words, *command):
    before = everything()
    status, _, errors = run(capsys, *command)
    assert (status, words in errors) == (2, True), errors
    assert "damaged" not in errors
    assert everything() == before


def evaluate(source=THETA, **options):
    return tb.evaluate(tb.Gaussian(1.0), source, BALL, out="out.npy", memory=9000, **options)


def stop_early(done, _):
    if done > 50:
        raise KeyboardInterrupt


@pytest.mark.parametrize("name", ["out.npy", "out.phi.npy"])
@pytest.mark.parametrize("folder", [[], ["--run", "r"]])
def test_evaluate_replaces_a_file_only_when_asked(capsys, name, folder):
    np.save("in.npy", THETA)
    np.save(name, [7.0])
    command = "evaluate", "in.npy", *JOB, "--out", "out.npy", *folder
    assert_refused(capsys, f"{name} already exists", *command)
    assert run(capsys, *command, "--overwrite")[0] == 0
    np.testing.assert_allclose(np.load("out.npy"), BOUNDS)


@pytest.mark.parametrize(
    ("source", "out"),
    [
        ("parts/b.npy", "parts/b.npy"),
        ("parts", "parts/b.npy"),
        ("parts/*.npy", "parts/../parts/b.npy"),
        ("parts", "soft.npy"),
        ("parts", "hard.npy"),
        ("in.phi.npy", "in.npy"),
    ],
)
def test_evaluate_never_replaces_an_input(capsys, source, out):
    Path("parts").mkdir()
    for name in "parts/a.npy", "parts/b.npy", "in.phi.npy":
        np.save(name, THETA)
    Path("soft.npy").symlink_to("parts/b.npy")
    os.link("parts/b.npy", "hard.npy")
    assert_refused(capsys, "the input", "evaluate", source, *JOB, "--out", out, "--overwrite")


def test_a_mapped_array_is_an_input():
    np.save("out.npy", THETA)
    with pytest.raises(ValueError, match="the input"):
        evaluate(np.load("out.npy", mmap_mode="r"), overwrite=True)


def test_a_job_without_phi_removes_only_the_phi_of_the_bounds_that_it_replaces():
    evaluate()
    evaluate(grid={"scale": [1, 2]}, overwrite=True)
    assert not Path("out.phi.npy").exists()
    np.save("out.phi.npy", [7.0])
    evaluate(grid={"scale": [1, 2]}, overwrite=True)
    assert np.load("out.phi.npy").tolist() == [7]


def test_a_file_that_appears_during_the_job_stays():
    with pytest.raises(ValueError, match="already exists"):
        evaluate(progress=lambda *_: np.save("out.npy", [7.0]))
    assert np.load("out.npy").tolist() == [7]


def test_resuming_replaces_what_the_job_could_at_first_and_nothing_newer():
    np.save("out.npy", [7.0])
    with pytest.raises(KeyboardInterrupt):
        evaluate(run="r", overwrite=True, progress=stop_early)
    evaluate(run="r", resume=True)
    np.testing.assert_allclose(np.load("out.npy"), BOUNDS)
    np.save("out.npy", [8.0, 9.0])
    for folder in "r", "never begun":
        with pytest.raises(ValueError, match="already exists"):
            evaluate(run=folder, resume=True)
    assert np.load("out.npy").tolist() == [8, 9]


@pytest.mark.parametrize("name", ["posterior", "predict"])
def test_a_table_replaces_a_file_only_when_asked_and_never_an_input(capsys, name):
    frame = table(tasks=8)
    Path("rows").mkdir()
    frame[:20].to_parquet("rows/part-0.parquet")
    frame[20:].to_parquet("elsewhere.parquet")
    Path("rows/part-1.parquet").symlink_to("../elsewhere.parquet")
    frame.to_csv("past.csv")
    command = name, FIT, "rows", "--out"
    assert_refused(capsys, "past.csv already exists", *command, "past.csv")
    for out in "rows/part-0.parquet", "rows/new.parquet", "elsewhere.parquet":
        assert_refused(capsys, "the input", *command, out, "--overwrite")
    if name == "predict":
        assert_refused(
            capsys, "the input", *command, "past.csv", "--given", "past.csv", "--overwrite"
        )
    assert run(capsys, *command, "past.csv", "--overwrite")[0] == 0
    assert len(pd.read_csv("past.csv")) == (8 if name == "posterior" else len(frame))


@pytest.mark.parametrize("resume", [[], ["--resume"]])
@pytest.mark.parametrize("command", ["tune", "evaluate"])
def test_the_users_own_checkpoint_is_not_a_runs(capsys, command, resume):
    Path("model").mkdir()
    path = "model/checkpoint.safetensors"
    safetensors.torch.save_file({"w": torch.tensor(THETA)}, path)
    assert_refused(capsys, "choose a new folder", command, path, *JOB, "--run", "model", *resume)


@pytest.mark.parametrize(
    "name", ["settings.json", "draws.safetensors", "past_tasks.json", "choice.json", ".lock"]
)
def test_a_fit_leaves_the_users_files_in_its_folder(name):
    Path("r").mkdir()
    Path("r", name).write_text('{"mine": 1}')
    before = everything()
    with pytest.raises(ValueError, match=f"{name}.*choose a new folder"):
        fitted(table(tasks=8), run="r")
    assert everything() == before


def test_the_inputs_of_a_design_are_kept():
    inputs = np.ones((5, 4))
    design = tb.Design.from_inputs(inputs, tb.Linear())
    np.save("inputs.npy", [7.0])
    with pytest.raises(ValueError, match=r"inputs\.npy"):
        tb.tune(tb.Gaussian(1.0), THETA, design, run=".")
    tb.tune(tb.Gaussian(1.0), THETA, design, run="r")
    with pytest.raises(ValueError, match="part of the run"):
        tb.evaluate(tb.Gaussian(1.0), THETA, design, out="r/inputs.npy", overwrite=True)
    assert (np.load("inputs.npy").tolist(), np.load("r/inputs.npy").shape) == ([7], (5, 4))


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("report.html", ["report", "r"]),
        ("audit.json", ["audit", "r"]),
        ("audit.png", ["audit", "r"]),
        ("comparison.json", ["compare", "--run", "r"]),
    ],
)
def test_what_is_added_to_a_run_spares_the_users_files(capsys, name, command):
    tb.evaluate(tb.Gaussian(1.0), THETA, BALL, run="r")
    Path("r", name).write_text('{"mine": 1}')
    assert_refused(capsys, f"{name} is not as torchbounds writes it", *command)


def test_a_report_replaces_an_earlier_one(capsys):
    shutil.copytree(FIT, "r")
    assert [run(capsys, "report", "r")[0] for _ in range(2)] == [0, 0]


def test_a_learner_replaces_only_a_learners_file():
    learner = tb.Learner(tb.Gaussian(1.0), "linear", 3)
    safetensors.torch.save_file({"model": torch.ones(3)}, "mine.safetensors")
    Path("notes.txt").write_text("mine")
    before = everything()
    for name in before:
        with pytest.raises(ValueError, match="overwrite=True"):
            learner.save(name)
    assert everything() == before
    learner.save("mine.safetensors", overwrite=True)
    learner.update([1.0, 0.0, 0.0], 2.0)
    learner.save("mine.safetensors")
    expected = np.log(2 * np.pi * 2) / 2 + 2**2 / 4
    assert float(tb.Learner.load("mine.safetensors").log_loss) == pytest.approx(expected)
