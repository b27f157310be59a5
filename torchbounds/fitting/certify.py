"""Bounding the learner's log-loss on new tasks."""

import dataclasses
import math
import os
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchbounds.data.encoding import Encoding
from torchbounds.data.new_rows import read_like
from torchbounds.data.tasks import Tasks
from torchbounds.devices import entry_point, resolve_device
from torchbounds.fitting.fitted import Fitted
from torchbounds.fitting.heads.model import NO_BOUND
from torchbounds.fitting.interface import require_tasks, warn_of
from torchbounds.fitting.regression.mixed_model import MixedModel
from torchbounds.fitting.regression.model import RegressionModel
from torchbounds.fitting.regression.request import in_table_units, on_the_host
from torchbounds.fitting.regression.storing import read_model
from torchbounds.inference.population import Noise, Population
from torchbounds.io.names import listed
from torchbounds.likelihoods import Likelihood
from torchbounds.likelihoods.base import checked_likelihood
from torchbounds.numerics.tensors import as_tensor
from torchbounds.priors import Prior
from torchbounds.runs.stored import Stored


@dataclasses.dataclass(frozen=True, eq=False)
class Certificate:
    """Upper bounds on the Bayesian learner's cumulative log-loss, in nats and the table's units.

    Attributes:
        log_loss: The total.
        per_task: One bound for each of `names`. Nested tasks are learned together, so they have
            one for each outermost group.
        tasks, rows: How many the bound covers.
        exact: Whether the bound is the log-loss itself.
        warnings: What was left out on reading.
    """

    log_loss: float
    per_task: Tensor = dataclasses.field(repr=False)
    names: list[str] = dataclasses.field(repr=False)
    tasks: int
    rows: int
    exact: bool
    warnings: tuple[str, ...]


@entry_point
def certify(
    fitted: Fitted | Prior | str | os.PathLike[str],
    tasks: Any,
    likelihood: Likelihood | str | None = None,
    *,
    device: str | torch.device = "cpu",
) -> Certificate:
    """min over Q of E_Q[log-loss] + KL(Q‖prior) for each task, which is at least −ln p(y | X).

    That is the cumulative log-loss of the learner that starts from the prior and sees the task's
    rows in any order. The bound is about these very rows, and assumes nothing of their source.
    It is exact for linear tasks under Gaussian and Student-t priors and their mixtures, and for
    coefficients with standard errors under the sparse families too. `exact` says whether it is.

    Args:
        fitted: A result of `fit`, or its run folder. Or any `Prior` over the weights in the
            table's own units, intercept first.
        tasks: A `Tasks`. For a result of `fit`, also a frame or a path with the columns fitted.
        likelihood: Needed with a `Prior`. A `Linear` one gives the noise.

    Example:
        >>> tasks = tb.Tasks.from_coefficients([[2.0]], standard_errors=[[1.0]])
        >>> certificate = tb.certify(tb.Gaussian(1.0), tasks, tb.Linear())
        >>> round(float(certificate.log_loss), 4)  # −ln N(2; 0, 1 + 1)
        2.2655
    """
    if isinstance(fitted, Prior):
        model, new = _never_fitted(fitted, tasks, likelihood), tasks
    elif isinstance(fitted, Fitted | str | os.PathLike):
        model = _mixed_model(fitted)
        if (
            likelihood is not None
            and checked_likelihood(likelihood).name != model.encoding.likelihood
        ):
            raise ValueError(
                f"this prior was fitted for the {model.encoding.likelihood} likelihood"
            )
        new = read_like(model.encoding, tasks)
    else:
        raise ValueError(f"expected a result of fit, its run folder or a Prior; got {fitted!r:.80}")
    dataset, parts, exact = model.dataset(new, resolve_device(device)), [], True
    for _, solution in dataset.solutions(model.population, model.fallback):
        parts.append(solution.loss)
        exact &= solution.exact
    losses, nesting = torch.cat(parts).cpu().numpy() + dataset.offsets, model.encoding.nesting
    names = new._names(dataset.chosen[dataset.firsts], depth=1 if nesting == "table" else None)
    names = model.encoding.levels[:1] if nesting == "rooted" else names
    if not np.isfinite(losses).all():
        lost = [names[group] for group in np.flatnonzero(~np.isfinite(losses))]
        raise ValueError(f"the log-loss of {listed(lost)} overflows; look for extreme values there")
    warn_of(new.warnings)
    total, each = math.fsum(losses), torch.from_numpy(losses)
    return Certificate(total, each, names, len(new), new.rows, exact, new.warnings)


def _mixed_model(fitted: Fitted | str | os.PathLike[str]) -> MixedModel:
    if not isinstance(fitted, Fitted):
        return read_model(Stored.read(fitted))
    if not isinstance(fitted._model, RegressionModel):
        raise ValueError(f"{NO_BOUND}, and its classes are not fixed; use predict with given rows")
    return fitted._model.mixed


def _never_fitted(prior: Prior, tasks: Tasks, likelihood: Likelihood | str | None) -> MixedModel:
    require_tasks(tasks)
    if likelihood is None and tasks.target is not None:
        raise ValueError("a Prior needs a likelihood too, as in likelihood=Linear(noise=0.5)")
    learned = Encoding.learn(tasks, checked_likelihood(likelihood or "linear").name, fitting=False)
    encoding, noise = in_table_units(learned, prior, every_weight=True), Noise()
    if encoding.has_noise:
        level = as_tensor(checked_likelihood(likelihood or "linear")._noise_level, "noise")
        if level.numel() != 1:
            raise ValueError(f"noise must be one number here; got shape {tuple(level.shape)}")
        noise = Noise(level.item() / encoding.noise_scale)
    return MixedModel(prior.family, Population(on_the_host(prior), noise), 0.0, encoding)
