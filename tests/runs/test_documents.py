"""The typed documents of a run, and the one function that runs every job."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torchbounds as tb
from tests.cli.running import run, run_json
from torchbounds.runs import documents
from torchbounds.runs.folder import Run
from torchbounds.runs.job import Job, run_job
from torchbounds.runs.stored import Stored, is_of_a_network

TESTS = Path(__file__).parents[1]
STORED_RUNS = sorted(path.parent for path in TESTS.glob("**/prior.json"))
FIT = TESTS / "tasks/format_1_with_draws"
JOB = ["--sample", "laplace", "--shape", "20,3", "--horizon", "9", "--likelihood", "logistic"]


@pytest.mark.parametrize("folder", STORED_RUNS, ids=lambda folder: folder.name)
def test_a_stored_run_loses_nothing_on_being_read(folder):
    stored = Run(folder)
    stored.require_undamaged()
    if is_of_a_network(folder):
        read = {"prior.json": documents.NetworkFile.read(folder / "prior.json")}
    else:
        read = {"prior.json": Stored.read(folder).document}
    read |= {"settings.json": stored.settings()} if stored.begun else {}
    read |= {"result.json": stored.result()} if stored.finished else {}
    for name, document in read.items():
        document.write(Path(name))
        assert json.loads(Path(name).read_text()) == json.loads((folder / name).read_text())


@pytest.mark.parametrize(
    ("name", "place", "value", "message"),
    [
        ("prior", "fit.fallback", 1.5, "fit.fallback cannot be 1.5; it should be less than 1"),
        ("prior", "fit.standardization.target_scale", 0, "target_scale cannot be 0; it should be"),
        ("prior", "fit.standardized_prior.loc", [[1], []], "loc cannot be [[1], []]; it should"),
        ("prior", "fit.standardization", 3, "fit.standardization cannot be 3; it should be a JSON"),
        ("prior", "assumptions.horizon", 5, "in assumptions, it lacks the key 'design'"),
        ("result", "calibration.bins", [{}], "it lacks the key 'calibration.bins[0].predicted'"),
        ("result", "log_loss", float("nan"), "log_loss cannot be nan; it should be a finite"),
        ("result", "rows", "12", "rows cannot be '12'; it should be a valid integer"),
        ("result", "converged", 1, "converged cannot be 1; it should be a valid boolean"),
    ],
)
def test_damage_is_named_by_file_and_field(name, place, value, message):
    path = Path(shutil.copytree(FIT, "r"), f"{name}.json")
    content = entry = json.loads(path.read_text())
    *outer, key = place.split(".")
    for step in outer:
        entry = entry[step]
    entry[key] = value
    path.write_text(json.dumps(content))
    with pytest.raises(ValueError, match=f"{name}.json is damaged") as caught:
        tb.Fitted.load("r")
    assert message in str(caught.value)


def test_names_that_are_not_unicode_survive():
    names = ["caf\udce9", "東京"]
    documents.PastTasks(names=names).write(Path("p.json"))
    assert documents.PastTasks.read(Path("p.json")).names == names


def test_a_job_is_finished_only_once_it_has_stored_everything():
    calls = []

    def compute(folder):
        def store(folder):
            calls.append("store")
            if calls.count("store") == 1:
                raise KeyboardInterrupt
            return documents.Document(answer=42)

        calls.append("compute")
        return "computed", store

    job = Job(lambda: calls.append("settings") or {"command": "count"}, compute, lambda _: "loaded")
    assert (run_job(job, None, False), calls) == ("computed", ["compute"])
    with pytest.raises(KeyboardInterrupt):
        run_job(job, "r", False)
    assert [path.name for path in Path("r").iterdir()] == ["settings.json"]
    assert run_job(job, "r", True) == "computed"
    assert json.loads(Path("r/result.json").read_text()) == {"answer": 42}


def test_the_commands_print_what_python_prints(capsys):
    theta = torch.randn(20, 3, dtype=torch.float64)
    design = tb.Design.ball(9, tb.Logistic())
    results = {
        "tune": tb.tune(tb.Gaussian(1.0), theta, design, objective="max", run="tune"),
        "evaluate": tb.evaluate(tb.Gaussian(1.0), theta, design, tail=0.2, run="evaluate"),
    }
    for name, result in results.items():
        printed = run(capsys, name, "--run", name, "--resume")[1]
        assert printed.split() == [*str(result).split(), "Run", name]
    assert "(max over 20 rows, exact)" in str(results["tune"])
    assert "the worst 20%" in str(results["evaluate"])


TUNED = "prior objective converged rows initial boundary message steps warnings assumptions run"


@pytest.mark.parametrize(
    ("command", "fields"),
    [
        (["tune"], f"{TUNED} guessing beats_guessing"),
        (
            ["tune", "--prior", "gaussian,laplace", "--method", "closed"],
            f"{TUNED} guessing beats_guessing held_out_rows ranking verdict",
        ),
        (["evaluate"], "rows mean max quantiles cvar worst prior assumptions tail"),
        (["evaluate", "--grid", "scale=1,2"], "rows mean max best prior assumptions grid"),
    ],
)
def test_the_json_has_the_released_fields(capsys, command, fields):
    printed = run_json(capsys, *command, *JOB, "--run", "r")
    assert set(printed) == set(fields.split())
    assert run_json(capsys, command[0], "--run", "r", "--resume") == printed


def test_only_run_files_need_pydantic():
    code = """if True:
        import sys
        sys.modules["pydantic"] = None
        import torch, torchbounds as tb, torchbounds.cli
        job = tb.Gaussian(1.0), torch.randn(9, 2), tb.Design.ball(9, tb.Logistic())
        rows = {"task": torch.arange(40) // 5, "y": torch.randn(40)}
        fitted = tb.fit(tb.Tasks.from_formula("y ~ 1 + (1 | task)", rows), "linear")
        print(tb.regret_bound(*job), tb.tune(*job), tb.evaluate(*job), fitted, tb.Learner, tb.nn)
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
