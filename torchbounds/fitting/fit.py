"""Tuning a prior on past tasks' rows."""

import os
from collections.abc import Callable, Iterable

import torch

from torchbounds.data.tasks import Tasks
from torchbounds.devices import entry_point, resolve_device
from torchbounds.fitting.fitted import Fitted
from torchbounds.fitting.heads.job import checked_episodes, heads_job
from torchbounds.fitting.interface import require_whole, warn_of
from torchbounds.fitting.regression.job import regression_job
from torchbounds.fitting.regression.request import Request
from torchbounds.likelihoods import Likelihood
from torchbounds.priors import Prior
from torchbounds.runs.job import run_job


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

    That has a closed form for linear tasks under a Gaussian. Otherwise it is estimated, or for a
    wrapped prior or your own, replaced by the bound of `certify`.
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
            "hierarchical" take nested tasks. Or any `Prior` over the weights that vary, in the
            table's own units and intercept first: every hyperparameter that it was given moves.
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
    require_whole(max_steps, "max_steps", 1)
    place, say = resolve_device(device), progress or (lambda _: None)
    options = prior, freeze, covariance, noise, fallback, seed, reml
    if exchangeable:
        episodes = checked_episodes(tasks, likelihood, *options)
        heads = run_job(heads_job(tasks, episodes, int(max_steps), place, say), run, resume)
        result = Fitted._of(heads)
    else:
        request = Request.checked(tasks, likelihood, *options)
        model = run_job(regression_job(tasks, request, int(max_steps), place, say), run, resume)
        result = Fitted._of(model)
    warn_of(result.warnings)
    return result
