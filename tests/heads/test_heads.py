import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special

import torchbounds as tb
from tests.cli.running import run, run_json
from tests.heads.samples import NEW, PAST, Encoder, fit, labels_of, log_loss, tasks_of
from torchbounds.export.targets import export
from torchbounds.fitting.heads.mode import Labels, find_mode
from torchbounds.runs.stored import Stored


@pytest.fixture(scope="module")
def past():
    return Encoder().episodes(PAST, 30)


@pytest.fixture(scope="module")
def new():
    return Encoder().episodes(NEW, 40, rows=10)


@pytest.fixture(scope="module")
def fitted(past, tmp_path_factory):
    return fit(past, run=tmp_path_factory.mktemp("heads"))


def best_isotropic(episodes, center):
    """The log-loss at the scale that suits these very episodes."""
    x, (count, ways, rows, _) = torch.tensor(episodes - center), episodes.shape
    x = x / x.square().sum(-1).mean().sqrt()
    basis, upper = torch.linalg.qr(x[:, :, :4].flatten(1, 2).mT)
    given, asked = (
        Labels(torch.arange(ways).repeat_interleave(n).expand(count, -1), torch.full([count], 5), 5)
        for n in (4, rows - 4)
    )
    later = (x[:, :, 4:].flatten(1, 2) @ basis).mT
    best = np.inf
    for scale in np.logspace(-1, 5, 13):
        loss = asked.loss(scale * find_mode(scale * upper.mT, given) @ later).sum()
        if loss > best:
            break
        best = float(loss)
    return best / (count * ways * (rows - 4))


def test_it_learns_to_ignore_nuisance_and_knows_how_well(fitted, past, new):
    assert log_loss(fitted, new) < 0.5 * best_isotropic(new, past.mean((0, 1, 2)))
    # Its own figure is for classes that it has not seen, so it is somewhat above that for the past.
    assert 1.02 < fitted.log_loss / log_loss(fitted, past) < 1.2
    assert (fitted.covariance_model, fitted.converged, fitted.tasks) == ("full", True, 30)
    assert isinstance(fitted, tb.Fitted)
    assert fitted.covariance.shape == (25, 25)
    assert "clearly" not in str(fitted)


@pytest.mark.parametrize(
    ("features", "signal", "pool"), [(4, 1.5, 20), (150, 0.4, 20), (150, 0.4, None), (30, 0.0, 20)]
)
def test_it_loses_little_where_there_is_nothing_to_gain(features, signal, pool):
    encoder = Encoder(features, nuisance=0, signal=signal, pool=pool)
    past, new = encoder.episodes(PAST, 30), encoder.episodes(NEW, 30, rows=10)
    result = fit(past)
    assert log_loss(result, new) < 1.05 * best_isotropic(new, past.mean((0, 1, 2)))
    assert result.covariance_model == "scalar"


@pytest.mark.parametrize(("units", "offset"), [(1e-100, 0.0), (1e100, 1e106)])
def test_units_and_offsets_change_nothing(fitted, past, new, units, offset):
    found = log_loss(fit(past * units + offset), new * units + offset)
    assert found == pytest.approx(log_loss(fitted, new), rel=1e-3)


def test_features_on_very_different_scales(fitted, past, new):
    units = np.logspace(-1.5, 1.5, 24)
    assert log_loss(fit(past * units), new * units) < 1.3 * log_loss(fitted, new)


def test_labels_mean_nothing_across_tasks(fitted, past):
    labels, tasks = labels_of(past)
    renamed = [f"class {(label * 3 + task) % 7}" for label, task in zip(labels, tasks, strict=True)]
    other = tb.fit(
        tb.Tasks.from_arrays(past.reshape(-1, 24), renamed, tasks), "softmax", exchangeable=True
    )
    torch.testing.assert_close(other.prior.scale_tril, fitted.prior.scale_tril)


@pytest.mark.parametrize("point", [True, False])
def test_ragged_shuffled_tasks_are_predicted_as_if_alone(fitted, new, point):
    def frame(parts):
        rows = [
            [task, label, *x]
            for task, (labels, episode) in parts.items()
            for label, members in zip(labels, episode, strict=True)
            for x in members
        ]
        table = pd.DataFrame(rows, columns=["task", "y", *fitted.features[1:]])
        return table.sample(frac=1, random_state=0)

    kinds = {"a": [10, 9, 2], "b": [2, 30], "c": [9, 30, 10], "unasked": [2, 9]}
    shots = {"a": 4, "b": 1, "c": 5, "unasked": 2}
    given = frame({t: (k, new[i, : len(k), : shots[t]]) for i, (t, k) in enumerate(kinds.items())})
    asked = frame({t: (kinds[t], new[i, : len(kinds[t]), 6 + i :]) for i, t in enumerate("abc")})
    together = fitted.predict(asked, given, point=point).mean.numpy()
    for task in "abc":
        own = (asked.task == task).to_numpy()
        rows, seen = (x[x.task == task].drop(columns="task") for x in (asked, given))
        expected = np.zeros((own.sum(), 4))
        columns = np.searchsorted([2, 9, 10, 30], sorted(kinds[task]))
        expected[:, columns] = fitted.predict(rows, seen, point=point).mean
        np.testing.assert_allclose(together[own], expected, atol=1e-5)
    if point:
        heads = fitted.posterior(given)
        weights = heads.mean.numpy()[pd.Index(heads.names).get_indexer(asked.task)]
        x = asked[fitted.features[1:]].to_numpy()
        logits = weights[..., 0] + np.einsum("rkn,rn->rk", weights[..., 1:], x)
        np.testing.assert_allclose(special.softmax(logits, 1), together, atol=1e-5)
        assert heads.classes == ["2", "9", "10", "30"]


def test_the_average_against_draws_from_laplaces_posterior(fitted, new):
    given, asked = new[:1, :3, :2], new[:1, :3, 8:]
    x, later = (
        torch.nn.functional.pad(torch.tensor(part.reshape(-1, 24)), (1, 0), value=1.0)
        for part in (given, asked)
    )

    def objective(w):
        y = torch.tensor(labels_of(given)[0])
        loss = torch.nn.functional.cross_entropy(x @ w.T, y, reduction="sum")
        return loss - fitted.prior.log_prob(w).sum()

    mode = fitted.posterior(tasks_of(given)).mean[0]
    assert torch.autograd.functional.jacobian(objective, mode).abs().max() < 1e-6
    precision = torch.autograd.functional.hessian(objective, mode).view(75, 75)
    posterior = torch.distributions.MultivariateNormal(
        mode.flatten(), precision_matrix=precision / fitted.temperature
    )
    expected = (posterior.sample([20_000]).view(-1, 3, 25) @ later.T).softmax(1).mean(0).T
    found = fitted.predict(tasks_of(asked), tasks_of(given)).mean
    torch.testing.assert_close(found, expected, atol=0.02, rtol=0)


def test_averaging_is_less_sure_and_as_good_even_where_classes_are_separable():
    encoder = Encoder(150, nuisance=0, signal=0.4)
    result, new = fit(encoder.episodes(PAST, 20)), encoder.episodes(NEW, 20)
    assert log_loss(result, new, point=False) < 1.1 * log_loss(result, new)
    given, asked = map(tasks_of, np.split(new, 2, 2))
    mode, average = (result.predict(asked, given, point=p).mean.amax(1) for p in (True, False))
    assert average.mean() < mode.mean() - 1e-3


@pytest.mark.parametrize(("nuisance", "helped"), [(6.0, True), (0.0, False)])
def test_compare_says_whether_it_helps(nuisance, helped):
    episodes = Encoder(nuisance=nuisance).episodes(PAST, 30)
    result = tb.compare(tasks_of(episodes), "softmax", exchangeable=True, folds=2)
    assert (result.helped, result.verdict.startswith("Tuning did not help")) == (helped, not helped)
    entries = {entry["name"]: entry for entry in result.results}
    assert set(entries) == {"fitted", "tuned isotropic", "nearest centroid", "whitened logistic"}
    distances = episodes[:, :, 4:, None] - episodes[:, None, None, :, :4].mean(4)
    right = (distances**2).sum(-1).argmin(-1) == np.arange(5)[:, None]
    assert entries["nearest centroid"]["accuracy"] == pytest.approx(right.mean())
    best = best_isotropic(episodes, episodes.mean((0, 1, 2)))
    assert entries["tuned isotropic"]["log_loss"] == pytest.approx(best, rel=0.1)
    axes = Encoder(nuisance=nuisance).axes  # which give the true scatter within a class
    white = episodes @ np.linalg.cholesky(np.linalg.inv(np.eye(24) + axes.T @ axes))
    best = best_isotropic(white, white.mean((0, 1, 2)))
    assert entries["whitened logistic"]["log_loss"] == pytest.approx(best, rel=0.1)
    assert ("whitening" in result.verdict) == helped


def test_a_run_loads_and_resumes(fitted, past, new):
    for again in tb.Fitted.load(fitted.run), fit(past, run=fitted.run, resume=True):
        assert str(again) == str(fitted)
        assert log_loss(again, new[:2]) == log_loss(fitted, new[:2])
    assert torch.equal(tb.load_prior(fitted.run).scale_tril, fitted.prior.scale_tril)
    with pytest.raises(ValueError, match="different data"):
        fit(past[1:], run=fitted.run, resume=True)


def test_the_first_format_still_loads():
    """Its prior is N(0, I), under which two opposite rows have a margin z with z (1 + eᶻ) = 4."""
    stored = tb.Fitted.load(Path(__file__).with_name("format_1_run"))
    given = pd.DataFrame({"x1": [1.0, -1.0], "y": ["a", "b"]})
    chance = float(stored.predict(given, given, point=True).mean[0, 0])
    assert special.logit(chance) / (1 - chance) == pytest.approx(4)
    exec(export(Stored.read(stored.run), "torch"), names := {})
    assert names["scale_tril"].tolist() == [[1, 0], [0, 1]]


def test_ctrl_c_keeps_the_best_prior_and_the_run_goes_on(fitted, past):
    def stop(text):
        if "step 7" in text:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as stopped:
        fit(past, run="r", progress=stop)
    assert torch.equal(tb.load_prior("r").scale_tril, stopped.value.prior.scale_tril)
    with pytest.raises(ValueError, match="resume"):
        tb.Fitted.load("r")
    assert fit(past, run="r", resume=True).log_loss == pytest.approx(fitted.log_loss, rel=1e-4)
    Path("r/scale_tril.npy").write_bytes(b"")
    with pytest.raises(ValueError, match=r"prior\.json"):
        tb.Fitted.load("r")


@pytest.mark.parametrize("ways", [2, 5])
def test_the_exported_maps_give_the_same_head(fitted, new, ways):
    given, asked = new[:1, :ways, :4], new[:1, :ways, 4:]
    x, later, y = given.reshape(-1, 24), asked.reshape(-1, 24), labels_of(given)[0]
    expected = fitted.predict(tasks_of(asked), tasks_of(given), point=True).mean
    found = {target: {} for target in ("sklearn", "torch")}
    for target, names in found.items():
        exec(export(Stored.read(fitted.run), target), names)
    pipeline = found["sklearn"]["prior"].fit(x, y)
    np.testing.assert_allclose(pipeline.predict_proba(later), expected, atol=1e-4)
    np.testing.assert_allclose(found["torch"]["prior"](torch.tensor(x)), pipeline[0].transform(x))


def test_the_commands(capsys, past):
    labels, tasks = labels_of(past[:12])
    pd.DataFrame(past[:12].reshape(-1, 24)).add_prefix("e").assign(y=labels, t=tasks).to_csv(
        "t.csv", index=False
    )
    model = ["t.csv", "--task", "t", "--target", "y", "--run", "r"]
    result = run_json(capsys, "fit", *model, "--exchangeable")
    assert result["log_loss"] == pytest.approx(fit(past[:12]).log_loss, rel=1e-3)
    assert "not a bound" in " ".join(run(capsys, "fit", "--run", "r", "--resume")[1].split())
    assert "% right" in run(capsys, "compare", *model, "--exchangeable", "--folds", "2")[1]
    assert json.loads(Path("r/comparison.json").read_text())["helped"]
    assert run(capsys, "report", "r")[0] == 0
    assert "No regret bound covers the mode" in Path("r/report.html").read_text()
    asked = run_json(capsys, "predict", "r", "t.csv", "--given", "t.csv", "--point")
    assert asked["columns"] == ["t", *(f"{label}: mean" for label in range(5))]
    assert np.array(asked["data"])[:, 1:].argmax(1).tolist() == labels.tolist()
    heads = run_json(capsys, "posterior", "r", "t.csv")
    assert (heads["columns"][:4], len(heads["data"])) == (["t", "class", "intercept", "e0"], 60)
    for refused, why in (
        (["certify", "r", "t.csv"], "few-shot"),
        (["export", "r", "--to", "stan"], "sklearn or torch"),
        (["compare", *model, "--likelihood", "softmax"], "exchangeable"),
    ):
        status, _, errors = run(capsys, *refused)
        assert (status, why in errors) == (2, True), errors


def test_bad_input_is_refused_and_leaves_no_folder(fitted, past, new):
    tasks = tasks_of(past)
    words = pd.DataFrame({"t": [0, 1], "y": [0, 1], "colour": ["red", "blue"]})
    for call, why in (
        (lambda: tb.fit(tasks, "logistic", exchangeable=True), "softmax"),
        (lambda: fit(past, prior="laplace"), "leave out prior"),
        (lambda: fit(past, covariance="full"), "leave out covariance"),
        (lambda: fit(past[:2], run="r"), "at least 3"),
        (lambda: fit(past[:, :, :1], run="r"), "two rows of some class"),
        (lambda: fit(past[:, :1], run="r"), "two classes"),
        (lambda: fit(0 * past, run="r"), "same features"),
        (lambda: fit(np.zeros((3, 2, 2, 4097))), "4,096"),
        (lambda: fitted.predict(tasks), "given="),
        (lambda: fitted.predict(tasks_of(new[:3]), tasks_of(new[:2])), "given for '2'"),
        (lambda: fitted.predict(tasks_of(new[..., :3]), tasks), "features"),
        (lambda: tb.certify(fitted, tasks), "No regret bound"),
    ):
        with pytest.raises(ValueError, match=why):
            call()
    with pytest.raises(ValueError, match="only numbers"):
        tb.fit(tb.Tasks.from_frame(words, task="t", target="y"), "softmax", exchangeable=True)
    with pytest.raises(ValueError, match="no formula"):
        tb.fit(tb.Tasks.from_formula("y ~ 1 + (1 | t)", words), "softmax", exchangeable=True)
    assert not Path("r").exists()


def test_it_works_under_another_default_device_and_without_gradients(fitted, past, new, device):
    with torch.device("meta"), torch.inference_mode():
        found = fit(past, device=device)
        mean = found.predict(tasks_of(new[:2]), tasks_of(new[:2]), device=device).mean
    assert mean.device.type == device.type
    assert found.log_loss == pytest.approx(fitted.log_loss, rel=1e-4)
