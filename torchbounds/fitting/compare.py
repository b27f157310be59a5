"""Setting the fitted prior beside simpler ones, on held-out tasks."""

from collections.abc import Callable, Iterable

import torch

from torchbounds.data.tasks import Tasks
from torchbounds.devices import entry_point, resolve_device
from torchbounds.fitting.heads.job import checked_episodes, compare_heads
from torchbounds.fitting.interface import require_whole, warn_of
from torchbounds.fitting.regression.comparison import compare_regressions
from torchbounds.fitting.regression.request import Request
from torchbounds.fitting.results import Comparison
from torchbounds.likelihoods import Likelihood
from torchbounds.priors import Prior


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

    With `exchangeable`, the others are a tuned isotropic prior, the nearest centroid, and
    logistic regression on features that are whitened by the past classes' scatter.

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
    require_whole(folds, "folds", 2)
    place, say = resolve_device(device), progress or (lambda _: None)
    options = prior, freeze, covariance, noise, fallback, seed, reml
    if exchangeable:
        episodes = checked_episodes(tasks, likelihood, *options)
        result = compare_heads(tasks, episodes, int(folds), seed, place, say)
    else:
        request = Request.checked(tasks, likelihood, *options)
        result = compare_regressions(tasks, request, int(folds), place, say)
    warn_of(result.warnings)
    return result
