"""Run folders and the command line."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import torchbounds as tb
from tests.tasks.oracles import designs, linear_loss
from tests.tasks.samples import fitted, table
from torchbounds import cli
from torchbounds.optimize.checkpoint import SearchCheckpoint
from torchbounds.tasks import objective, whitening

FORMAT_1 = Path(__file__).parent / "format_1_run"
EXAMPLE = Path(tb.__file__).parent / "examples" / "grunfeld.csv"
FIT = "t.csv --task shop --target y --features a,b --covariance full"


def read(path):
    return json.loads(Path(path).read_text())


def interrupt(text):
    if "step 10," in text:
        raise KeyboardInterrupt


@pytest.fixture
def command(capsys):
    def run(line, status=0):
        with pytest.raises(SystemExit) as ended:
            cli.main(line.split() if isinstance(line, str) else line)
        printed = capsys.readouterr()
        assert ended.value.code == status, printed.err
        return printed

    return run


@pytest.mark.parametrize("prior", ["gaussian", "laplace"])
def test_a_run_loads_as_it_was_fitted(prior):
    frame = table(tasks=10)
    result = fitted(frame, run="r", prior=prior, covariance="diagonal", fallback=None)
    loaded, stored, saved = tb.Fitted.load("r"), read("r/prior.json"), read("r/result.json")
    assert repr(loaded) == repr(result)
    assert repr(tb.load_prior("r")) == repr(result.prior)
    assert loaded.predict(frame, frame).mean.equal(result.predict(frame, frame).mean)
    assert tb.certify("r", frame).log_loss == result.log_loss
    assert (stored["family"], stored["assumptions"]) == ("mixture", {"likelihood": "linear"})
    units, weights = stored["fit"]["standardization"], np.array(saved["task_weights"])
    if stored["fit"]["units"] == "standardized":
        weights = weights * units["target_scale"] / units["scale"]
        weights[:, 0] += units["target_center"] - weights @ units["center"]
    np.testing.assert_allclose(weights, result.posterior(frame).mean)
    logged = [event.value for event in EventAccumulator("r").Reload().Scalars("objective")]
    np.testing.assert_allclose(logged, saved["history"], rtol=1e-6)


@pytest.mark.parametrize("likelihood", ["linear", "logistic"])
def test_an_interrupted_run_keeps_its_best_and_resumes(likelihood):
    frame = table(likelihood)
    with pytest.raises(KeyboardInterrupt) as stopped:
        fitted(frame, likelihood, run="r", progress=interrupt)
    assert repr(tb.load_prior("r")) == repr(stopped.value.prior)
    whole = fitted(frame, likelihood)
    # A logistic fit does not minimise its bound, so an earlier prior's may be a little lower.
    least = whole.log_loss - 0.1 * (likelihood == "logistic")
    assert least < tb.certify("r", frame).log_loss < whole.log_loss + 1
    with pytest.raises(ValueError, match="resume the fit"):
        tb.Fitted.load("r")
    with pytest.raises(ValueError, match="different data"):
        fitted(frame.assign(a=frame.a + 1), likelihood, run="r", resume=True)
    for _ in range(2):
        again = fitted(frame, likelihood, run="r", resume=True)
        assert again.log_loss == pytest.approx(whole.log_loss, abs=1e-7)


def test_a_run_resumes_where_eigenvectors_have_other_signs(monkeypatch):
    frame, identified = table(), whitening.identified
    with pytest.raises(KeyboardInterrupt):
        fitted(frame, run="r", progress=interrupt)
    fitted(frame, run="whole")
    monkeypatch.setattr(whitening, "identified", lambda *given: -identified(*given))
    fitted(frame, run="r", resume=True)
    resumed, whole = (read(f"{run}/result.json")["history"] for run in ("r", "whole"))
    np.testing.assert_allclose(resumed[:10], whole[:10], rtol=1e-7)
    assert resumed[-1] == pytest.approx(whole[-1], abs=1e-6)


def add_in_any_order(monkeypatch):
    """As a GPU does: a sum's last bits differ each time. Gives the list of the points computed."""
    random, points = np.random.default_rng(0), []
    evaluate, sensitivities = objective.Objective.__call__, whitening.sensitivities

    def terms(self, population, own=objective.Objective._terms):
        return (term * (1 + 1e-14 * random.normal()) for term in own(self, population))

    def rough_sensitivities(*given):
        sums = sensitivities(*given)
        return type(sums)(*(x * (1 + 1e-14 * torch.randn_like(x)) for x in sums))

    monkeypatch.setattr(objective.Objective, "_terms", terms)
    monkeypatch.setattr(whitening, "sensitivities", rough_sensitivities)
    monkeypatch.setattr(
        objective.Objective, "__call__", lambda self, x: points.append(x) or evaluate(self, x)
    )
    return points


@pytest.mark.parametrize(
    "options", [{}, {"noise": "per-task"}, {"prior": tb.Gaussian(torch.ones(3), torch.zeros(3))}]
)
def test_a_run_resumes_where_sums_differ_in_their_last_bits(monkeypatch, options):
    options = options | ({"covariance": None, "fallback": None} if "prior" in options else {})
    expected, points, histories = fitted(table(), **options), add_in_any_order(monkeypatch), []

    def step(self, loss, *more, own=SearchCheckpoint.step):
        histories[-1].append((loss, len(points)))
        own(self, loss, *more)

    monkeypatch.setattr(SearchCheckpoint, "step", step)
    for resume in False, True:
        points.clear()
        histories.append([])
        with pytest.raises(KeyboardInterrupt):
            fitted(table(), run="r", resume=resume, progress=interrupt, **options)
    (losses, work), (losses_again, work_again) = (zip(*x, strict=True) for x in histories)
    assert losses_again == losses
    assert work[-1] - work[0] >= 10
    assert work_again[-1] - work_again[0] <= 2  # A later stage's first point is computed anew.
    resumed = fitted(table(), run="r", resume=True, **options)
    assert resumed.log_loss == pytest.approx(expected.log_loss, abs=1e-5)


def test_a_search_that_was_stored_without_pins_resumes():
    shutil.copytree(FORMAT_1.with_name("format_1_interrupted_search"), "r")
    resumed = fitted(table(), run="r", resume=True)
    assert resumed.log_loss == pytest.approx(fitted(table()).log_loss, abs=1e-6)


def test_a_format_1_run_still_reads():
    result, prior = tb.Fitted.load(FORMAT_1), tb.load_prior(FORMAT_1)
    tasks = list(designs(pd.read_csv(EXAMPLE), "firm", "log_investment", result.features[1:]))
    parts = [(p.loc.numpy(), (p.scale_tril @ p.scale_tril.T).numpy()) for p in prior.components]
    losses = np.array(
        [[linear_loss(*task, *part, result.noise) for part in parts] for task in tasks]
    )
    expected = -np.log(np.exp(-losses) @ prior.weights.numpy())
    np.testing.assert_allclose(tb.certify(result, EXAMPLE).per_task, expected, atol=1e-8)


def test_an_interrupted_format_1_run_resumes():
    shutil.copytree(FORMAT_1.with_name("format_1_interrupted"), "r")
    options = {"covariance": None, "noise": None}
    resumed = fitted(table(), run="r", resume=True, **options)
    chosen = read("r/choice.json")
    expected = fitted(table(), covariance=chosen["covariance"], noise=chosen["noise"])
    assert resumed.log_loss == pytest.approx(expected.log_loss, abs=1e-6)


@pytest.mark.parametrize(
    ("place", "value"),
    [
        ("task", [["shop"]]),
        ("target", 7),
        ("classes", [None]),
        ("categories", {"a": "u", "scale(b)": None}),
        ("units", "metres"),
        ("formula.weights", ["w"]),
        ("formula.scalings", None),
        ("formula.scalings", {"scale(b)": [1.0]}),
        ("formula.scalings", {}),
    ],
)
def test_damage_deep_in_a_fit_names_the_file(place, value):
    frame = table(tasks=10)
    tasks = tb.Tasks.from_formula("y ~ a + scale(b) + (1 | shop)", frame)
    tb.fit(tasks, "linear", noise="pooled", fallback=0, run="r")
    document, (*outer, key) = read("r/prior.json"), place.split(".")
    (document["fit"][outer[0]] if outer else document["fit"])[key] = value
    Path("r/prior.json").write_text(json.dumps(document))
    with pytest.raises(ValueError, match=r"prior\.json .*damaged"):
        tb.certify("r", frame)


def test_a_damaged_or_foreign_run_is_refused():
    document = read(FORMAT_1 / "prior.json")
    document["fit"]["standardized_prior"]["loc"].pop()
    Path("prior.json").write_text(json.dumps(document))
    with pytest.raises(ValueError, match="damaged"):
        tb.certify(".", EXAMPLE)
    del document["fit"]
    Path("prior.json").write_text(json.dumps(document))
    with pytest.raises(ValueError, match="not made by `fit`"):
        tb.certify(".", EXAMPLE)


def test_the_commands_print_their_json(command):
    frame = table()
    frame.to_csv("t.csv")
    printed = command(f"fit {FIT} --noise pooled --run r --json")
    result, expected = json.loads(printed.out), fitted(frame)
    assert "t.csv: read" in printed.err
    assert result["features"] == ["intercept", "a", "b"]
    assert (result["tasks"], result["noise_spread"], result["converged"]) == (40, 0, True)
    for key in "loc", "covariance", "noise", "log_loss":
        np.testing.assert_allclose(result[key], getattr(expected, key), rtol=1e-6)
    assert json.loads(command(f"fit {FIT} --noise pooled --run r --resume --json").out) == result
    assert json.loads(command("fit --run r --resume --json").out) == result
    certified = json.loads(command("certify r t.csv --json").out)
    assert (certified["log_loss"], certified["tasks"]) == (result["log_loss"], 40)
    compared = json.loads(command(f"compare {FIT} --noise pooled --folds 2 --run r --json").out)
    assert compared == read("r/comparison.json")
    assert set(compared["results"][0]) == {"name", "log_loss", "difference", "standard_error"}


@pytest.mark.parametrize("change", ["--target b --features a", "--target y --features a"])
def test_a_comparison_of_another_model_is_kept_out_of_a_run(command, change):
    table().to_csv("t.csv")
    fitted(table(), run="r")
    assert "was fitted with" in command(f"compare t.csv --task shop {change} --run r", 2).err
    assert not Path("r/comparison.json").exists()


def test_a_damaged_choice_is_made_again():
    expected = fitted(table(), run="r").log_loss
    Path("r/result.json").unlink()
    Path("r/choice.json").write_text('{"covariance": "odd", "noise": 3, "reasons": []}')
    assert fitted(table(), run="r", resume=True).log_loss == pytest.approx(expected)


def test_the_commands_print_names_as_text(command):
    frame = table("logistic", tasks=6).rename(columns={"a": "[bold]a"})
    frame.assign(shop="[/red]" + frame.shop.astype(str)).to_csv("t.csv", index=False)
    model = "t.csv --task shop --target y --likelihood logistic --covariance scalar"
    assert "[bold]a" in command(f"fit {model} --run r").out
    printed = command("certify r t.csv").out
    assert "[/red]3" in printed
    assert "at most" in printed
    assert "Tuning did not help" in command(f"compare {model} --folds 2").out


def test_fit_alone_uses_the_example(command):
    printed = command("fit --covariance scalar").out
    assert "11 tasks" in printed
    assert "fallback" in printed
    assert len(list(Path("runs").glob("*-fit/prior.json"))) == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit t.csv", "give --task COL and --target COL"),
        (f"fit {FIT} --likelihood logistic", "line 2, column 'y'"),
        (f"fit {FIT} --resume", "--resume needs --run"),
        (f"compare {FIT} --run t.csv", "is a file"),
        ("certify nowhere t.csv", "not a run folder"),
    ],
)
def test_bad_input_exits_with_2(command, line, message):
    table().to_csv("t.csv")
    assert message in command(line, status=2).err
    assert not list(Path().glob("runs/*"))
