"""Bounding the learner's log-loss on new tasks."""

import dataclasses
import math
import os
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchbounds.devices import entry_point, resolve_device
from torchbounds.inference.linear import Summaries
from torchbounds.io.names import listed
from torchbounds.runs.stored import Stored
from torchbounds.tasks.dataset import Dataset
from torchbounds.tasks.fitted import Fitted, warn_of
from torchbounds.tasks.model import Model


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
    fitted: Fitted | str | os.PathLike[str], tasks: Any, *, device: str | torch.device = "cpu"
) -> Certificate:
    """min over Q of E_Q[log-loss] + KL(Q‖prior) for each task, which is at least −ln p(y | X).

    That is the cumulative log-loss of the learner that starts from the prior and sees the task's
    rows in any order. The bound is about these very rows, and assumes nothing of their source.
    It is exact for linear tasks, except under a Laplace prior, or with per-task noise when tasks
    are nested or one has no residual at all.

    Args:
        fitted: A result of `fit`, or its run folder.
        tasks: A `Tasks`, a frame or a path, with the columns that were fitted.
    """
    if not isinstance(fitted, Fitted | str | os.PathLike):
        raise ValueError(f"expected a result of fit or its run folder; got {fitted!r:.80}")
    model = fitted._model if isinstance(fitted, Fitted) else Model.read(Stored.read(fitted))
    new, parameters = model.encoding.read(tasks), model.parameters
    dataset = Dataset(new, model.encoding, resolve_device(device))
    losses = dataset.losses(parameters, model.fallback, "bound")
    names = new._names(dataset.chosen[dataset.firsts], depth=1)
    if not np.isfinite(losses).all():
        lost = [names[group] for group in np.flatnonzero(~np.isfinite(losses))]
        raise ValueError(f"the log-loss of {listed(lost)} overflows; look for extreme values there")
    exact = dataset.summarized and model.family != "laplace"
    if parameters.spread > 0:
        summaries = (batch.data for batch in dataset.batches if isinstance(batch.data, Summaries))
        exact &= dataset.depth == 1 and not any(part.fits_a_task_exactly() for part in summaries)
    warn_of(new.warnings)
    total, each = math.fsum(losses), torch.from_numpy(losses)
    return Certificate(total, each, names, len(new), new.rows, exact, new.warnings)
