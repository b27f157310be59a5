"""Tuning a prior on past tasks' rows."""

import functools
import math
import os
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from torchbounds import runs
from torchbounds.devices import entry_point, resolve_device
from torchbounds.engine.ranks import Ranks
from torchbounds.inference.population import Population
from torchbounds.io import atomic
from torchbounds.likelihoods import Likelihood
from torchbounds.optimize.checkpoint import SearchCheckpoint
from torchbounds.priors.base import Prior
from torchbounds.runs.folder import Run
from torchbounds.runs.job import Job, Store, run_job
from torchbounds.runs.ownership import CHOICE
from torchbounds.tasks import columns, diagnostics, display
from torchbounds.tasks.choice import Choice, choose, fit_choice, is_choice, other_reasons
from torchbounds.tasks.dataset import Dataset
from torchbounds.tasks.fitted import Fitted, warn_of
from torchbounds.tasks.grouped import Tasks
from torchbounds.tasks.model import Model
from torchbounds.tasks.objective import Controls
from torchbounds.tasks.request import Request
from torchbounds.tasks.storing import describe_model
from torchbounds.tasks.uncertainty.deferred import Uncertainty
from torchbounds.tasks.uncertainty.draws import Evidence
from torchbounds.tasks.uncertainty.shared_effects import coefficient_table
from torchbounds.tasks.whitening import Form

_STORED_TASKS = 2000


@entry_point
def fit(
    tasks: Tasks,
    likelihood: Likelihood | str,
    *,
    covariance: str | None = None,
    noise: str | None = None,
    fallback: float | None = None,
    prior: Prior | str = "gaussian",
    freeze: str | Iterable[str] = (),
    reml: bool | None = None,
    exchangeable: bool = False,
    run: str | os.PathLike[str] | None = None,
    resume: bool = False,
    max_steps: int = 1000,
    seed: int = 0,
    device: str | torch.device = "cpu",
    progress: Callable[[str], None] | None = None,
) -> Fitted:
    """The prior P that maximises the marginal likelihood Π over tasks of E_P p(y | X, w).

    That has a closed form for linear tasks. For others it is integrated numerically, or where
    that is out of reach, replaced by the bound of `certify`.
    The prior suits new tasks that are drawn as the past ones were.

    Tasks from a formula get its covariance, pooled noise and no fallback, unless those are given.
    With neither a formula nor a `covariance`, a column that is constant within every task gets
    one effect for all tasks.

    Args:
        likelihood: `Linear`, `Logistic`, `Poisson` or `Softmax`, or the name of one. The noise is
            learned, whatever `Linear` holds.
        covariance: "scalar" or "diagonal", on centred and standardised features, or "full".
            None takes the richest, unless a simpler one is clearly better on held-out tasks.
        noise: "pooled", or "per-task" for a log-normal noise level. None takes per-task if the
            tasks' noise differs at all, but pooled for a `Prior`.
        fallback: The weight with which N(0, 2.5²), in standardised units, is mixed in. None means
            1/(tasks + 1) under 30 tasks, and 0 otherwise or for a `Prior`.
        prior: A family's name. Only "gaussian" has a full covariance, and only it and
            "hierarchical" take nested tasks. Or any `Prior` over the weights in the table's own
            units, intercept first: every hyperparameter that it was given moves, as in `tune`.
        freeze: That `Prior`'s hyperparameters to leave as they are.
        reml: For linear models, estimate the spreads and the noise by restricted maximum
            likelihood. `log_loss` is still the certificate of the prior that results. None means
            REML for a linear formula under a named Gaussian prior, as in lme4.
        exchangeable: For few-shot heads: a softmax whose class labels mean nothing across tasks.
            All classes share one prior, tuned by how its mode predicts each task's later rows.
        run: A folder for `prior.json`, checkpoints and TensorBoard events. None writes nothing.
        resume: Continue that run, if its data and settings are the same.
        max_steps: When to give up.
        seed: Decides the folds.
        device: Where to compute. "auto" is CUDA if there is one.
        progress: Called now and then with a line on what is happening.

    Raises:
        KeyboardInterrupt: On Ctrl-C, with the best prior so far as its `prior` and in the run.

    Example:
        >>> shop = torch.arange(200) // 10
        >>> sales = 5 + torch.randn(20)[shop] + 0.1 * torch.randn(200)
        >>> tasks = tb.Tasks.from_formula("sales ~ 1 + (1 | shop)", {"shop": shop, "sales": sales})
        >>> fitted = tb.fit(tasks, "linear")
        >>> fitted.tasks, round(fitted.noise, 1)
        (20, 0.1)
    """
    if exchangeable:
        from torchbounds.heads.fitting import fit_heads

        others = {"covariance": covariance, "noise": noise, "fallback": fallback, "prior": prior}
        others["reml"] = reml or None
        return fit_heads(tasks, likelihood, others, run, resume, max_steps, device, progress)
    request = Request.checked(
        tasks, likelihood, prior, freeze, covariance, noise, fallback, seed, reml
    )
    if not (isinstance(max_steps, int) and max_steps > 0):
        raise ValueError(f"max_steps must be a positive whole number; got {max_steps!r}")
    dataset = request.dataset(tasks, resolve_device(device))
    settings = functools.partial(_settings, dataset, request, max_steps)
    search = functools.partial(_search, dataset, request, max_steps, progress or (lambda _: None))
    result = run_job(Job(settings, search, lambda folder: Fitted.load(folder.path)), run, resume)
    warn_of(result.warnings)
    return result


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
) -> tuple[Fitted, Store]:
    checkpoint = SearchCheckpoint(folder, Ranks(), None)
    choice, encoding = _choose(dataset, request, folder, say), request.encoding(dataset.encoding)
    assumptions = {"likelihood": request.likelihood}
    inner = dataset.tasks._labels[:-1] if request.prior == "hierarchical" else ()
    groups = tuple([columns.text(label) for label in level] for level in inner)
    best: Model | None = None

    def model_of(population: Population) -> Model:
        fallback = request.fallback_for(len(dataset.tasks))
        return Model(request.prior, population, fallback, encoding).tidied()

    def log(loss: float, population: Population) -> None:
        nonlocal best
        model, scalars = model_of(population), {}
        if model.noise is not None:
            scalars = {"noise": model.noise, "noise_spread": model.population.noise.spread}
        if checkpoint.best is None or loss < checkpoint.best[0]:
            best = model
        checkpoint.step(loss, model.prior(groups), scalars)
        caveat = " before the fallback" if model.fallback else ""
        say(f"fitting: step {len(checkpoint.history) - 1}, log-loss {loss:.8g}{caveat}")

    def save_prior(folder: Run, prior: Prior, model: Model | None, converged: bool) -> None:
        assert model is not None
        folder.save_prior(prior, assumptions, converged=converged, fit=describe_model(model))

    controls = Controls(
        max_steps=max_steps,
        on_step=log,
        remembered=checkpoint.remembered,
        pinned=checkpoint.pinned,
    )
    with checkpoint.recording(lambda folder, prior: save_prior(folder, prior, best, False)):
        outcome = fit_choice(dataset, request, choice, controls)
        model = model_of(outcome.population)
        encoded = dataset.under(encoding)
        losses, means = encoded.losses_and_means(model.population, model.fallback)
        doubts = diagnostics.about_table(dataset)
        doubts += diagnostics.about_fit(encoded, model, means)
        form = Form(choice.covariance, choice.noise, reml=request.reml)
        evidence = Evidence.of(encoded, model, form, request, outcome.has_curvature)
        result = Fitted._of(
            model,
            model.prior(groups),
            coefficients=coefficient_table(encoded, model, evidence.root),
            _uncertainty=Uncertainty.of_fit(encoded, model, form, evidence),
            log_loss=math.fsum(losses),
            tasks=len(dataset.tasks),
            rows=dataset.tasks.rows,
            converged=outcome.trouble is None,
            message=outcome.trouble or f"converged in {outcome.steps} steps",
            covariance_model=choice.covariance,
            choices=(*choice.reasons, *other_reasons(request, dataset)),
            warnings=(*doubts, *([f"the search {outcome.trouble}"] if outcome.trouble else [])),
            run=folder and folder.path,
        )
        chosen = {"covariance": choice.covariance, "noise": choice.noise or "none"}
        checkpoint.finish(assumptions | chosen, result.prior, result.log_loss)

    def store(folder: Run) -> "runs.documents.FitResult":
        save_prior(folder, result.prior, model, result.converged)
        extras = {"history": checkpoint.history, **_task_weights(encoded, model, means)}
        say("working out intervals and held-out calibration")
        extras["sha256"] = result._uncertainty.store(folder.path)
        draws = result._uncertainty.draws
        assert draws is not None
        extras["task_intervals"] = display.task_intervals(encoded, model, draws)
        extras["calibration"] = display.calibration(dataset, model, request, choice)
        return result._document(**extras)

    return result, store


def _choose(
    dataset: Dataset, request: Request, folder: Run | None, say: Callable[[str], None]
) -> Choice:
    """Validation takes most of the time, so a run keeps its outcome for resuming."""
    path = folder and folder.path / CHOICE
    if path and path.exists():
        saved = atomic.read_json(path)
        if is_choice(saved):
            return Choice(**saved)
    choice = choose(dataset, request, say)
    if path:
        atomic.write_json(path, choice._asdict())
    return choice


def _task_weights(encoded: Dataset, model: Model, means: np.ndarray) -> dict[str, Any]:
    """The posterior means of some of the tasks, for the report."""
    chosen, count = encoded.chosen, min(len(means), _STORED_TASKS)
    some = np.argsort(chosen)[np.linspace(0, len(means) - 1, count).round().astype(int)]
    weights = means[some].reshape(-1, *model.encoding.shape)
    if model.units == "table":
        weights = model.in_table_units(means[some])
    return {"task_weights": weights.tolist(), "task_names": encoded.tasks._names(chosen[some])}
