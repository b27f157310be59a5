import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import torchbounds as tb
from tests.report.reading import FEATURE, TARGET, Page
from tests.tasks import samples
from torchbounds.cli import main
from torchbounds.report import bound_sections, wording
from torchbounds.report.record import Record
from torchbounds.tuning import workload

DESIGN = tb.Design.ball(100, tb.Linear(), radius=2.0)
THETA = np.random.default_rng(0).normal(0, 3, (200, 4))


def torchbounds(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    return stop.value.code


def report(run="run"):
    assert torchbounds("report", run) == 0
    return Page(run)


def gaussian_bounds(scale):
    return (THETA**2).sum(1) / (2 * scale**2) + 2 * np.log1p(100 * scale**2)


def up(bound):
    """Four significant digits, rounded up."""
    unit = 10.0 ** (np.floor(np.log10(bound)) - 3)
    return f"{np.ceil(bound / unit) * unit:.4g}"


@pytest.mark.parametrize(
    ("bound", "shown"),
    [(325.839, "325.9"), (0.1, "0.1"), (-1.2349, "-1.234"), (12345.01, "12,346"), (0.0, "0")],
)
def test_bounds_are_rounded_up(bound, shown):
    assert wording.at_most(bound) == shown


def test_a_tuned_run(capsys):
    scale = tb.tune(tb.Gaussian(1.0), THETA, DESIGN, run="run").prior.scale.item()
    page = report()
    assert page.sections == ["prior", "guarantee", "weights", "hyperparameters", "convergence"]
    assert f"standard deviation {scale:.4g}" in page.text
    assert f"the mean bound is {up(gaussian_bounds(scale).mean())} nats" in page.text
    assert f"against {up(gaussian_bounds(1).mean())} before" in page.text
    assert all(x in page.text for x in ("at most 100 examples", "norm at most 2", "800 weights"))
    assert f"tuned: {scale:.4g}" in page.figures["hyperparameters"]

    capsys.readouterr()
    assert torchbounds("report", "run", "--json") == 0
    assert json.loads(capsys.readouterr().out) == {"report": str(Path("run/report.html"))}
    events = EventAccumulator("run").Reload()
    assert sorted(events.Tags()["images"]) == sorted(f"report/{name}" for name in page.figures)
    (image,) = events.Images("report/weights")
    assert Image.open(io.BytesIO(image.encoded_image_string)).size == (image.width, image.height)
    assert "objective" in events.Tags()["scalars"]


@pytest.mark.parametrize(
    ("prior", "drawn"), [(tb.SpikeAndSlab(0.5, 1.0), 0.25), (tb.Gaussian(1.0), 1.0)]
)
def test_zeros_are_drawn_only_where_the_prior_has_no_spike(prior, drawn):
    tb.tune(prior, np.sign(THETA) * [1, 0, 0, 0], DESIGN, run="run")
    record = Record.read(Path("run"))
    section = next(x for x in bound_sections.sections(record, record.stored) if x.name == "weights")
    heights, edges, _ = section.figure.axes[0].patches[0].get_data()
    assert heights @ np.diff(edges) == pytest.approx(drawn)
    assert "75.0% are exactly 0" in section.caption


def test_a_ranking(capsys):
    np.save("w.npy", THETA)
    flags = "--horizon", "100", "--likelihood", "linear", "--run", "run", "--json"
    assert torchbounds("tune", "w.npy", "--prior", "laplace,gaussian", *flags) == 0
    first, second = json.loads(capsys.readouterr().out)["ranking"]
    Path("w.npy").unlink()
    page = report()
    assert f"|gaussian|{first['held_out']:.4g}|0" in page.text
    assert f"|laplace|{second['held_out']:.4g}|" in page.text
    assert set(page.figures) == {"ranking", "weights", "hyperparameters", "convergence"}
    assert "laplace" in page.figures["convergence"]


def test_an_evaluation():
    tb.evaluate(tb.Gaussian(2.0), THETA, DESIGN, run="run")
    bounds = gaussian_bounds(2.0)
    assert f"|Row {bounds.argmax()}, among the worst|{up(bounds.max())}" in report().text


def test_a_grid():
    grid = {"scale": [10.0, 3.0, 0.1], "horizon": [1000, 100]}
    other = tb.Design.ball(7, tb.Linear(), radius=2.0)
    tb.evaluate(tb.Gaussian(1.0), THETA, other, grid=grid, run="run")
    page = report()
    assert "at most 100 examples" in page.text
    assert f"lowest mean bound is {up(gaussian_bounds(3.0).mean())} nats" in page.text
    assert "|scale at horizon 100|3|3" in page.text
    assert "|scale at horizon 1,000|3|3" in page.text
    assert "best: 3" in page.figures["hyperparameters"]


def test_an_interrupted_run_and_a_killed_one():
    def interrupt(step, objective):
        if step == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tb.tune(tb.StudentT(4.0, 0.01), THETA, DESIGN, run="run", progress=interrupt)
    page = report()
    assert page.sections == ["prior", "guarantee", "convergence"]
    assert all(x in page.text for x in ("best so far", "--resume", "Unfinished after 2 steps"))
    Path("run/prior.json").unlink()
    assert "It has saved no prior" in report().text


@pytest.mark.filterwarnings("ignore:the largest")
def test_an_optimum_on_the_boundary():
    tb.tune(tb.Gaussian(1.0), torch.zeros(3, 2), DESIGN, run="run")
    assert "The search did not converge" in report().text


def test_a_fit_with_its_comparison_and_audit(fitted):
    page = Page(fitted.run)
    assert set(page.figures) == {
        "tasks",
        "calibration",
        "weights",
        "comparison",
        "convergence",
        "audit",
    }
    error, spread = fitted.coefficients[FEATURE]["standard_error"], fitted.covariance[1, 1].sqrt()
    assert f"|{FEATURE}|{fitted.loc[1]:.5g}|{error:.4g}|{spread:.4g} (" in page.text
    assert "|<u>rival|14|1.5 ± 0.25" in page.text
    assert "The audit found regret above the bound" in page.text


@pytest.mark.parametrize(
    ("prior", "caveat"),
    [("gaussian", "every task afresh"), ("hierarchical", "this prior leaves out")],
)
def test_a_nested_fit_names_the_learner_that_its_bound_is_for(prior, caveat, capsys):
    options = {"prior": prior, "covariance": "scalar", "fallback": 0.1, "run": "run"}
    samples.fitted(samples.table(), task="region/shop", **options)
    text = report().text
    assert all(x in text for x in ("SD by region", "of each 'region' together", caveat))
    assert torchbounds("export", "run", "--to", "torch") == 0
    assert caveat in capsys.readouterr().out.replace("\n# ", " ")


def test_a_curve_from_a_sample_says_so(monkeypatch):
    monkeypatch.setattr(workload, "_SAMPLE_WEIGHTS", 1)
    tb.tune(tb.Laplace(1.0), np.tile(THETA, (4, 1)), DESIGN, run="run")
    assert "for a sample of the rows" in report().text


def test_names_stay_text(fitted):
    page = Page(fitted.run)
    assert not page.tags & {"script", "b", "i", "u"}
    assert all(name in page.text for name in (TARGET, "<b>task", "<i>run"))
    assert FEATURE in page.figures["weights"]


def test_bad_folders(capsys):
    assert torchbounds("report", ".") == 2
    assert "not a run folder" in capsys.readouterr().err
    Path("comparison.json").write_text('{"results": [{}], "verdict": ""}')
    assert torchbounds("report", ".") == 2
    assert "damaged" in capsys.readouterr().err
    assert not Path("report.html").exists()
