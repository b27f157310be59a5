"""A regression fit from start to end: choose the model, search, diagnose and store."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from torchbounds import runs
from torchbounds.data import columns
from torchbounds.data.tasks import Tasks
from torchbounds.engine.ranks import Ranks
from torchbounds.fitting.interface import Summary
from torchbounds.fitting.regression import diagnostics, display
from torchbounds.fitting.regression.choice import Choice, choose, fit_choice, other_reasons
from torchbounds.fitting.regression.dataset import Dataset
from torchbounds.fitting.regression.mixed_model import MixedModel
from torchbounds.fitting.regression.model import RegressionModel
from torchbounds.fitting.regression.objective import Controls
from torchbounds.fitting.regression.request import Request
from torchbounds.fitting.regression.storing import describe_model
from torchbounds.fitting.regression.uncertainty.deferred import Uncertainty
from torchbounds.fitting.regression.uncertainty.draws import Evidence
from torchbounds.fitting.regression.uncertainty.shared_effects import coefficient_table
from torchbounds.fitting.regression.whitening import Form
from torchbounds.inference.population import Population
from torchbounds.optimize.checkpoint import Interrupted, SearchCheckpoint
from torchbounds.runs.folder import Run
from torchbounds.runs.job import Job, Store
from torchbounds.runs.ownership import CHOICE
from torchbounds.runs.stored import Stored

_STORED_TASKS = 2000


def regression_job(
    tasks: Tasks, request: Request, max_steps: int, device: torch.device, say: Callable[[str], None]
) -> Job[RegressionModel]:
    """`fit` for regression tasks. Bad input is refused here, before any folder is made."""
    dataset = request.dataset(tasks, device)
    return Job(
        functools.partial(_settings, dataset, request, max_steps),
        functools.partial(_search, dataset, request, max_steps, say),
        lambda folder: RegressionModel.stored(Stored.read(folder.path)),
    )


def _settings(dataset: Dataset, request: Request, max_steps: int) -> dict[str, Any]:
    tasks, settings = (
        dataset.tasks,
        {"command": "fit", **request.settings(), "max_steps": max_steps},
    )
    if tasks._formula:
        settings["formula"] = tasks._formula.describe()
    shape = {"tasks": len(tasks), "rows": tasks.rows, "features": dataset.encoding.features}
    return settings | {"data": shape | {"checksum": dataset.checksum()}}


def _search(
    dataset: Dataset,
    request: Request,
    max_steps: int,
    say: Callable[[str], None],
    folder: Run | None,
) -> tuple[RegressionModel, Store]:
    checkpoint = SearchCheckpoint(folder, Ranks(), None)
    choice, encoding = _choose(dataset, request, folder, say), request.encoding(dataset.encoding)
    assumptions = {"likelihood": request.likelihood}
    inner = dataset.tasks._labels[:-1] if request.prior == "hierarchical" else ()
    groups = tuple([columns.text(label) for label in level] for level in inner)
    best: list[Population] = []  # the best so far, once there is one
    fallback = request.fallback_for(len(dataset.tasks))

    def model_of(population: Population) -> MixedModel:
        return MixedModel(request.prior, population, fallback, encoding).tidied()

    def log(loss: float, population: Population) -> None:
        if checkpoint.best is None or loss < checkpoint.best[0]:
            best[:] = [population]
        prior, scalars = population.prior, {}
        if folder:  # Only TensorBoard needs the table's units, which take a fifth of a small fit.
            model = model_of(population)
            prior = model.prior(groups)
            if model.noise is not None:
                scalars = {"noise": model.noise, "noise_spread": model.population.noise.spread}
        checkpoint.step(loss, prior, scalars)
        caveat = " before the fallback" if fallback else ""
        say(f"fitting: step {len(checkpoint.history) - 1}, log-loss {loss:.8g}{caveat}")

    def save_prior(folder: Run, model: MixedModel, converged: bool) -> None:
        facts: dict[str, Any] = {"converged": converged, "fit": describe_model(model)}
        facts |= {"row_shape": model.covered[0]} if model.is_shifted else {}
        folder.save_prior(model.prior(groups), assumptions, **facts)

    @contextlib.contextmanager
    def recording() -> Iterator[None]:
        try:
            with checkpoint.recording(lambda folder, _: save_prior(folder, model_of(*best), False)):
                yield
        except Interrupted:
            raise Interrupted(model_of(*best).prior(groups)) from None

    controls = Controls(
        max_steps=max_steps,
        on_step=log,
        remembered=checkpoint.remembered,
        pinned=checkpoint.pinned,
    )
    with recording():
        outcome = fit_choice(dataset, request, choice, controls)
        model = model_of(outcome.population)
        encoded = dataset.under(encoding)
        losses, means = encoded.losses_and_means(model.population, model.fallback)
        doubts = diagnostics.about_table(dataset)
        doubts += diagnostics.about_fit(encoded, model, means)
        form = Form(choice.covariance, choice.noise, reml=request.reml)
        evidence = Evidence.of(encoded, model, form, request, outcome.has_curvature)
        summary = Summary(
            log_loss=math.fsum(losses),
            tasks=len(dataset.tasks),
            rows=dataset.tasks.rows,
            converged=outcome.trouble is None,
            message=outcome.trouble or f"converged in {outcome.steps} steps",
            covariance_model=choice.covariance,
            choices=(*choice.reasons, *other_reasons(request, dataset)),
            warnings=(*doubts, *([f"the search {outcome.trouble}"] if outcome.trouble else [])),
            run=folder.path if folder else None,
        )
        coefficients = coefficient_table(encoded, model, evidence.root)
        uncertainty = Uncertainty.of_fit(encoded, model, form, evidence)
        result = RegressionModel(model.prior(groups), summary, model, coefficients, uncertainty)
        chosen = {"covariance": choice.covariance, "noise": choice.noise or "none"}
        checkpoint.finish(assumptions | chosen, result.prior, summary.log_loss)

    def store(folder: Run) -> "runs.documents.FitResult":
        save_prior(folder, model, summary.converged)
        extras = {"history": checkpoint.history, **_task_weights(encoded, model, means)}
        say("working out intervals and held-out calibration")
        extras["sha256"] = uncertainty.store(folder.path)
        draws = uncertainty.draws
        assert draws is not None
        extras["task_intervals"] = display.task_intervals(encoded, model, draws)
        extras["calibration"] = display.calibration(dataset, model, request, choice)
        return result.document(**extras)

    return result, store


def _choose(
    dataset: Dataset, request: Request, folder: Run | None, say: Callable[[str], None]
) -> Choice:
    """Validation takes most of the time, so a run keeps its outcome for resuming."""
    path = folder and folder.path / CHOICE
    if path and path.exists():
        with contextlib.suppress(ValueError):  # A damaged choice is made again.
            saved = runs.documents.ChoiceFile.read(path)
            return Choice(saved.covariance, saved.noise, saved.reasons, saved.shrunk)
    choice = choose(dataset, request, say)
    if path:
        runs.documents.ChoiceFile(**choice._asdict()).write(path)
    return choice


def _task_weights(encoded: Dataset, model: MixedModel, means: np.ndarray) -> dict[str, Any]:
    """The posterior means of some of the tasks, as the prior measures them, for the report."""
    chosen, count = encoded.chosen, min(len(means), _STORED_TASKS)
    some = np.argsort(chosen)[np.linspace(0, len(means) - 1, count).round().astype(int)]
    weights = (means[some] - model.covered[2]).reshape(-1, *model.encoding.shape)
    if model.family == "gaussian" and model.is_whitened:
        weights = model.in_table_units(means[some])
    return {"task_weights": weights.tolist(), "task_names": encoded.tasks._names(chosen[some])}
