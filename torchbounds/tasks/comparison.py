"""Setting the fitted prior beside simpler ones, on held-out tasks."""

import dataclasses
import numbers
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from torchbounds.design import Design
from torchbounds.devices import entry_point, resolve_device
from torchbounds.inference.population import NestedGaussian, Noise, Population
from torchbounds.likelihoods import Likelihood, Smooth
from torchbounds.priors import Gaussian, Prior
from torchbounds.runs.readable import Readable
from torchbounds.tasks import diagnostics
from torchbounds.tasks.choice import choose, fit_choice, paired
from torchbounds.tasks.dataset import FALLBACK_SCALE, Dataset
from torchbounds.tasks.fitted import warn_of
from torchbounds.tasks.grouped import Tasks
from torchbounds.tasks.objective import ROUGH, Controls
from torchbounds.tasks.request import WHITENED, Request
from torchbounds.tasks.stages import fit_in_stages
from torchbounds.tasks.whitening import Form
from torchbounds.tuning.tune import tune

_FITTED = "fitted"
_UNIT, _WIDE, _POOLED, _TWO_STAGE = "N(0, 1)", "N(0, 2.5²)", "complete pooling", "per-task fits"
_RIDGE = 10.0  # the prior scale that keeps a separable or short task's own fit finite
_TOLERANCE = ROUGH / 10
_MANY = 4000  # groups
_CLEAR = 2.0  # standard errors


@dataclasses.dataclass(frozen=True, eq=False)
class Comparison(Readable):
    """The result of `compare`.

    Attributes:
        results: Best first, each with its `name`, its held-out `log_loss` a task, its `difference`
            from the fitted prior's (positive is worse) and the paired `standard_error` of that.
        helped: Whether the fitted prior beat N(0, 1), N(0, 2.5²) and complete pooling, each by
            more than two standard errors.
        verdict: The conclusion in words.
        tasks, folds: How many there were.
        warnings: Reasons for doubt.
    """

    results: list[dict[str, Any]]
    helped: bool
    verdict: str
    tasks: int
    folds: int
    warnings: tuple[str, ...]

    def _lines(self) -> list[tuple[str, str]]:
        text = (
            "{log_loss:.6g} nats a task, {difference:+.3g} ± {standard_error:.2g} from the fitted"
        )
        ranked = [(entry["name"], text.format(**entry)) for entry in self.results]
        return [*ranked, ("Verdict", self.verdict), *(("Warning", w) for w in self.warnings)]


@entry_point
def compare(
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
    folds: int = 5,
    seed: int = 0,
    device: str | torch.device = "cpu",
    progress: Callable[[str], None] | None = None,
) -> Comparison:
    """The learner's log-loss on held-out tasks under the fitted prior, and under four others.

    Each fold repeats all of `fit`, its choices included, on the other folds' tasks. The others
    are N(0, 1) and N(0, 2.5²) in standardised units, one weight vector for all tasks, and `tune`
    on each task's own fit. Each learns its own noise, under the same noise model. Nested tasks
    are held out by outermost group. Logistic, Poisson and softmax losses are estimates, not bounds.

    With `exchangeable`, the others are a tuned isotropic prior and the nearest centroid.

    Args:
        folds: How many, or one a task if there are fewer tasks. The rest are as for `fit`.

    Example:
        >>> random, task = np.random.default_rng(0), np.arange(400) // 10
        >>> x = random.normal(size=(400, 3))
        >>> y = x.sum(1) + task % 2 + random.normal(0, 0.1, 400)  # only intercepts differ
        >>> tasks = tb.Tasks.from_arrays(x, y, task)
        >>> tb.compare(tasks, "linear", folds=2).helped
        True
    """
    if exchangeable:
        from torchbounds.heads.fitting import compare_heads

        others = {"covariance": covariance, "noise": noise, "fallback": fallback, "prior": prior}
        others["reml"] = reml or None
        return compare_heads(tasks, likelihood, others, folds, seed, device, progress)
    request = Request.checked(
        tasks, likelihood, prior, freeze, covariance, noise, fallback, seed, reml
    )
    if not (isinstance(folds, numbers.Integral) and folds >= 2):
        raise ValueError(f"folds must be a whole number, 2 or more; got {folds!r}")
    dataset = request.dataset(tasks, resolve_device(device))
    if request.encoding(dataset.encoding).nesting == "rooted":
        raise ValueError(
            "under this prior all tasks share a root, so none can be held out by itself; for "
            "nested tasks, use prior='hierarchical'"
        )
    if len(dataset.groups) < 3:
        raise ValueError(
            f"compare needs at least 3 values of {tasks.task[0]!r}; got {len(dataset.groups)}"
        )
    folds, scores = min(int(folds), len(dataset.groups)), []
    earlier: dict[tuple[str, str | None], Population] = {}
    for fold, (past, held) in enumerate(dataset.folds(folds, request.seed), 1):

        def say(text: str, fold: int = fold) -> None:
            if progress:
                progress(f"comparing, fold {fold} of {folds}: {text}")

        scores.append(_score(past, held, request, say, earlier))
    losses = {name: np.concatenate([score[name] for score in scores]) for name in scores[0]}
    found, results = diagnostics.about_table(dataset), []
    for name, loss in losses.items():
        if not (np.abs(loss) < 1e150).all():
            if name == _FITTED:
                raise ValueError("a held-out task's log-loss overflows; look for extreme values")
            found.append(f"{name} is left out, as its log-loss overflows on a held-out task")
            continue
        difference, error = paired(loss - losses[_FITTED], len(tasks))
        entry = {"name": name, "log_loss": float(loss.sum() / len(tasks))}
        results.append(entry | {"difference": difference, "standard_error": error})
    results.sort(key=lambda entry: entry["log_loss"])
    warn_of(found)
    return Comparison(results, *_conclude(results), len(tasks), folds, tuple(found))


def _score(
    past: Dataset,
    held: Dataset,
    request: Request,
    say: Callable[[str], None],
    earlier: dict[tuple[str, str | None], Population],
) -> dict[str, np.ndarray]:
    """Among many tasks, a fold starts from an `earlier` one's fit, and Q is only roughly solved."""
    choice, many, encoding = choose(past, request, say), len(past.groups) > _MANY, past.encoding
    controls, precision = (Controls(ROUGH), 1e-3) if many else (Controls(_TOLERANCE), 1e-10)
    say("fitting")
    near = earlier.get(choice[:2]) if many and request.prior in WHITENED else None
    near = near if request.start is None else None
    fitted = fit_choice(past, request, choice, dataclasses.replace(controls, near=near))[0]
    earlier[choice[:2]] = fitted
    own = held.under(request.encoding(encoding))
    scores = own.losses(fitted, request.fallback_for(len(past.chosen)), "estimate", precision)
    losses, alone, flat = (
        {_FITTED: _by_group(held, own, scores)},
        held.flattened(),
        past.flattened(),
    )
    rivals = {_UNIT: encoding.isotropic(1.0), _WIDE: encoding.isotropic(FALLBACK_SCALE)}
    rivals |= {
        _POOLED: encoding.isotropic(0.0),
        _TWO_STAGE: _tuned_on_own_fits(flat.sample(_MANY), fitted.noise, precision),
    }
    level, spread = fitted.noise.level, fitted.noise.spread
    for name, prior in rivals.items():
        say(name)
        rest = Form(None, choice.noise, loc=name == _POOLED)
        rival = Population(prior, Noise(level, max(abs(spread), 0.1) if spread else 0.0))
        if rest.loc or rest.noise:
            exact = dataclasses.replace(controls, integrate=False)  # With no spread, the bound is.
            rival = fit_in_stages(flat, rival, rest, exact).population
        losses[name] = _by_group(held, alone, alone.losses(rival, 0.0, "estimate", precision))
    return losses


def _by_group(held: Dataset, finer: Dataset, losses: np.ndarray) -> np.ndarray:
    owners = held.nodes[0, finer.chosen[finer.firsts]]
    return np.bincount(np.searchsorted(held.groups, owners), losses)


def _tuned_on_own_fits(past: Dataset, noise: Noise, precision: float) -> NestedGaussian:
    """Fit each task alone, then `tune` a Gaussian's mean and scales on those weights."""
    encoding, horizon = past.encoding, past.lengths[:, None].astype(float)
    ridge = Population(encoding.isotropic(_RIDGE), noise)
    weights = torch.from_numpy(past.losses_and_means(ridge, 0.0, precision)[1])
    if past.summarized:
        curvature = float(past.gram.diagonal().mean()) / noise.level**2
    else:
        curvature = encoding.distribution._typical_curvature(torch.from_numpy(past.targets))
    start = Gaussian(torch.ones_like(weights[0]), torch.zeros_like(weights[0]))
    design = Design.standardized(torch.from_numpy(horizon), Smooth(weights.new_tensor(curvature)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # Its advice is to use `fit`.
        tuned = tune(start, weights, design, max_steps=200).prior
    assert isinstance(tuned, Gaussian)
    assert tuned.loc is not None
    return NestedGaussian(tuned.scale.diag()[None], tuned.loc)


def _conclude(results: list[dict[str, Any]]) -> tuple[bool, str]:
    def margin(entry: dict[str, Any]) -> float:
        return entry["difference"] - _CLEAR * entry["standard_error"]

    def gap(entry: dict[str, Any]) -> str:
        return f"{abs(entry['difference']):.3g} ± {entry['standard_error']:.2g} nats a task"

    untuned = [entry for entry in results if entry["name"] in (_UNIT, _WIDE, _POOLED)]
    # A difference this small is the searches' own tolerance.
    close = [entry for entry in untuned if margin(entry) <= _TOLERANCE]
    rival = (close or untuned)[0]
    if not close:
        return True, (
            f"Tuning helped: the fitted prior beats the best simple choice, {rival['name']}, "
            f"by {gap(rival)}."
        )
    if rival["difference"] < 0:
        return False, f"Tuning did not help: {rival['name']} does better, by {gap(rival)}."
    return False, (
        f"Tuning did not help measurably: its gain over {rival['name']}, {gap(rival)}, could be "
        "chance."
    )
