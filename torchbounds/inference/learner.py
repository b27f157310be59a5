"""The online Bayesian learner, of which the regret bounds speak."""

import contextlib
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import safetensors
import torch
from torch import Tensor
from torch.distributions import Distribution

from torchbounds.devices import HOST, entry_point
from torchbounds.inference.online import predictive
from torchbounds.inference.online.components import FINE_STEP, Resolution
from torchbounds.inference.online.model import FittedPrior, Model, common_tasks, valid_rows
from torchbounds.inference.online.part import Part, first_parts
from torchbounds.io import tensor_files
from torchbounds.io.overwriting import require_free
from torchbounds.likelihoods import Likelihood, Linear
from torchbounds.numerics.tensors import (
    TensorLike,
    as_tensor,
    broadcast_shape,
    widened,
    without_reads,
)
from torchbounds.priors import Prior

FORMAT = 1
_MOST_NUMBERS = 2**29  # in the state: 4 GiB
# Where the updates are approximate anyway, many Gaussians are not worth their time.
_COARSE = Resolution(3 * FINE_STEP, 48)


class Learner:
    """p(y | x, rows so far) = E p(y | w · x) over the posterior, for any number of tasks at once.

    Linear regression is exact under Gaussians and their mixtures. Anything else is approximated,
    `exact` is then False, and no regret bound is promised for it. A row costs O(n²) for each of
    the mixture's Gaussians, or O(n · rank) while the prior's rank plus the rows seen is below n/2.
    All is computed in float64 on the device of x, and autograd follows it.

    Args:
        prior: A `Prior`, or a result of `fit`. That brings its own likelihood and noise, and its x
            is in the table's units: one entry for each of its `features`, so 1 comes first.
            A pandas row or frame, or a dict, is read by its labels, and needs no intercept.
            Under a hierarchical prior, the tasks along the last of the axes (…) learn together.
        likelihood: `Linear`, `Logistic`, `Poisson` or `Softmax`, or the name of one.
        features: n. No intercept is added.
        classes: A softmax's K, unless the prior's shape shows it.

    Example:
        >>> learner = tb.Learner(tb.Gaussian(1.0), tb.Linear(noise=1.0), features=1)
        >>> learner.update([1.0], 2.0)
        >>> round(learner.predict([1.0]).mean.item(), 4)  # halfway from the prior's 0 to 2
        1.0
    """

    @entry_point
    def __init__(
        self,
        prior: Prior | FittedPrior,
        likelihood: Likelihood | str | None = None,
        features: int | None = None,
        *,
        classes: int | None = None,
    ) -> None:
        self._begin(Model.checked(prior, likelihood, features, classes))

    @classmethod
    def _of(cls, model: Model, resolution: Resolution | None = None) -> Self:
        learner = cls.__new__(cls)
        learner._begin(model, resolution)
        return learner

    def _begin(self, model: Model, resolution: Resolution | None = None) -> None:
        is_linear = model.likelihood._has_noise
        self._model, self._rounds = model, 0
        self._resolution = resolution or (Resolution() if is_linear else _COARSE)
        self._start(model.rows_of_the_prior() or 1 if model.joins_tasks else 1)

    def _start(self, joined: int) -> None:
        model = self._model
        layout, noise = model.layout(joined), model.noise
        shape = (math.prod(layout.row),) if layout.merged else layout.row
        own = (*layout.batch, joined) if model.joins_tasks else layout.batch
        self._tasks = broadcast_shape({"the prior": own, "noise": noise.shape})
        arguments = layout.batch, shape, model.noise_spread, self._resolution
        self._parts = list(first_parts(layout.prior(model.prior), *arguments))
        self._loss, self._units = noise.new_zeros(self._tasks), model.units
        self._noise, self._joined = noise, joined

    def __repr__(self) -> str:
        model, kind = self._model, "exact" if self.exact else "approximate, with no bound promised"
        about = f"{model.prior.family} prior, {model.likelihood.name}, {model.features} features"
        return f"Learner({about}; {self._rounds:,} updates of tasks {self._tasks}; {kind})"

    @property
    def log_loss(self) -> Tensor:
        """Each task's −Σ ln p(y | x, earlier rows), of shape (…)."""
        return self._loss

    @property
    def exact(self) -> bool:
        """Whether this is the Bayesian learner itself, whose loss is −ln p(y | X).

        A Student-t or a noise level for each task is a continuous mixture. There it turns False
        if some task's posterior outruns the quadrature, so reading it waits for the device.
        """
        if not self._is_bayesian:
            return False
        quadrature_error = self._log_shares().exp() @ torch.cat(
            [part.quadrature_error for part in self._parts]
        )
        return not (quadrature_error.abs() > 1).any()

    @property
    def _is_bayesian(self) -> bool:
        linear = type(self._model.likelihood) is Linear
        return linear and all(part.sites is None for part in self._parts)

    @entry_point
    def predict(self, x: TensorLike, *, offset: TensorLike | None = None) -> Distribution:
        """The distribution of each task's target at x (…, n), which may have more axes in front.

        `offset` (…) is added to w · x. The result is a `Normal` or a mixture of them, a
        `Bernoulli`, a `Categorical`, or for counts a Poisson-lognormal.
        """
        x, offset = self._inputs(x, offset)
        shapes = {"x's tasks": x.shape[:-1], "the learner's": self._tasks}
        tasks = broadcast_shape(shapes | ({} if offset is None else {"offset": offset.shape}))
        rows, offset = self._rows(x, offset)
        model, summaries = self._model, []
        for part in self._parts:
            mean, root = part.gaussians.project(rows)
            likelihood = part.likelihood(model.likelihood, self._noise)
            if model.joins_tasks:
                mean, root = mean.mT.unsqueeze(-1), root.transpose(-3, -2).unsqueeze(-2)
            mean = mean if offset is None else mean + offset.unsqueeze(-2)
            each = predictive.summary(likelihood, mean, root)
            summaries.append(each.expand(*tasks, len(part.quadrature_error), -1))
        shares = self._log_shares().unsqueeze(-2) if model.joins_tasks else self._log_shares()
        return predictive.mixed(
            model.likelihood, shares.expand(*tasks, -1), torch.cat(summaries, -2)
        )

    @entry_point
    def update(
        self,
        x: TensorLike,
        y: TensorLike,
        *,
        offset: TensorLike | None = None,
        where: TensorLike | None = None,
        check: bool = True,
    ) -> None:
        """Add the loss of one row a task, x (…, n) and y (…), to `log_loss`, and learn from it.

        Args:
            offset: (…), added to w · x.
            where: (…), False for the tasks that have no row this time.
            check: If False, no value is read back from the device, and a bad row makes its
                task's loss NaN. Otherwise it raises ValueError and nothing is learned.
        """
        if hasattr(x, "columns"):  # A frame's rows are paired with others by its index.
            from torchbounds.io.pairing import with_rows_of  # Only now is pandas sure to be loaded.

            y, offset, where = (
                with_rows_of(x, value, name)
                for name, value in {"y": y, "offset": offset, "where": where}.items()
            )
        x, offset = self._inputs(x, offset)
        y = widened(as_tensor(y, "y"), x.device)
        present = None if where is None else as_tensor(where, "where").to(x.device) != 0
        given = {"x": x[..., 0], "y": y, "offset": offset, "where": present}
        tasks = common_tasks(given, self._tasks, settled=self._rounds > 0)
        if present is not None:
            x, y = x.where(present.unsqueeze(-1), 0.0), y.where(present, 0.0)
            offset = None if offset is None else offset.where(present, 0.0)
        valid = valid_rows(self._model, x, y, offset, check)
        rows, offset = self._rows(x, offset)
        self._refuse_oversize(tasks)
        others = (
            y.expand(tasks).unsqueeze(-1),
            offset,
            None if present is None else present[..., None],
        )
        with contextlib.nullcontext() if check else without_reads():
            parts, loss = self._after_each_task(rows, others, tasks)
        if valid is not None:
            loss = loss.where(valid, math.nan)
        self._parts, self._loss, self._tasks = parts, self._loss + loss, tasks
        self._rounds += 1

    def _after_each_task(
        self, rows: Tensor, others: Any, tasks: tuple[int, ...]
    ) -> tuple[list[Part], Tensor]:
        """The new state and the losses. Tasks that share a hierarchy learn one after another."""
        if not self._model.joins_tasks:
            return self._updated(self._parts, rows, others, self._noise)
        parts, losses = self._parts, []
        for task in range(tasks[-1]):
            own = [None if v is None else v.expand(*tasks, 1)[..., task, :] for v in others]
            noise = self._noise.expand(tasks)[..., task]
            parts, loss = self._updated(parts, rows[..., task, None, :], own, noise)
            losses.append(loss)
        return parts, torch.stack(losses, -1)

    def _updated(
        self, parts: list[Part], rows: Tensor, others: Any, noise: Tensor
    ) -> tuple[list[Part], Tensor]:
        given = self._model.likelihood
        after = [part.updated(part.likelihood(given, noise), rows, *others) for part in parts]
        return after, _log_mass(parts) - _log_mass(after)

    def _log_shares(self) -> Tensor:
        return _log_weights(self._parts).log_softmax(-1)

    def _inputs(self, x: TensorLike, offset: TensorLike | None) -> tuple[Tensor, Tensor | None]:
        """Both in float64, on the device to which the state has then moved."""
        model, x = self._model, as_tensor(self._model.in_order(x), "x")
        if x.shape[-1:] != (model.features,):
            raise ValueError(f"x must have shape (…, {model.features}); got {tuple(x.shape)}")
        if model.joins_tasks:
            tasks = self._joined if self._rounds else model.rows_of_the_prior()
            if x.ndim < 2 or tasks not in (None, x.shape[-2]):
                raise ValueError(
                    "a hierarchical prior takes a row for each of its tasks, so x must have shape "
                    f"(…, {tasks or 'K'}, {model.features}); got {tuple(x.shape)}"
                )
            if x.shape[-2] != self._joined:
                self._start(x.shape[-2])
        if offset is not None and model.classes:
            raise ValueError("a softmax ignores an offset that all its classes share; leave it out")
        device = HOST if x.is_mps else x.device
        if device != self._loss.device:
            self._parts = [part.to(device) for part in self._parts]
            self._loss, self._noise = self._loss.to(device), self._noise.to(device)
            self._units = None if self._units is None else self._units.to(device)
        shift = None if offset is None else widened(as_tensor(offset, "offset"), device)
        return widened(x, device), shift

    def _rows(self, x: Tensor, offset: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The inputs (…, K, D) of the K linear predictors to all the weights, and their offsets."""
        model, offset = self._model, None if offset is None else offset.unsqueeze(-1)
        if self._units is not None:
            x, shift = (x @ self._units).tensor_split([model.weights], -1)
            offset = shift if offset is None else offset + shift
        count = self._joined if model.joins_tasks else model.classes
        if count is None:
            return x.unsqueeze(-2), offset
        apart = torch.eye(count, dtype=x.dtype, device=x.device).unsqueeze(-1)
        each = x if model.joins_tasks else x.unsqueeze(-2)
        return (apart * each.unsqueeze(-2)).flatten(-2), offset

    def _refuse_oversize(self, tasks: tuple[int, ...]) -> None:
        model, count = self._model, math.prod(tasks[:-1] if self._model.joins_tasks else tasks)
        rank = tasks[-1] if model.joins_tasks else model.classes or 1
        numbers = count * sum(part.numbers_after(rank) for part in self._parts)
        if numbers > _MOST_NUMBERS:
            raise ValueError(
                f"the posteriors of these {count:,} tasks would take {numbers:,} numbers; the "
                f"limit is {_MOST_NUMBERS:,}. Give each of several learners some of the tasks"
            )

    @entry_point
    def state_dict(self) -> dict[str, Tensor]:
        """A copy of all that has been learned, as plain tensors."""
        state = {"format": torch.tensor(FORMAT), "rounds": torch.tensor(self._rounds)}
        state |= self._model.tensors() | {"log_loss": self._loss}
        for index, part in enumerate(self._parts):
            state |= {f"{index}.{name}": tensor for name, tensor in part.state().items()}
        contiguous = torch.contiguous_format
        return {name: x.detach().clone(memory_format=contiguous) for name, x in state.items()}

    @entry_point
    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Go on from the `state_dict` of a learner that was made with the same arguments."""
        for name, own in ({"format": torch.tensor(FORMAT)} | self._model.tensors()).items():
            if name not in state or not torch.equal(state[name].cpu(), own):
                what = "family, likelihood or size" if name == "kinds" else name
                raise ValueError(f"the state is that of a learner with another {what}")
        fresh = self._of(self._model, self._resolution)
        try:
            loss, rounds = state["log_loss"].to(HOST, copy=True), int(state["rounds"])
            tasks = tuple(loss.shape[:-1] if self._model.joins_tasks else loss.shape)
            if self._model.joins_tasks:
                fresh._start(loss.shape[-1])
            fresh._parts = [
                part.restored(
                    {k: state[f"{i}.{k}"].to(HOST, copy=True) for k in part.state()}, tasks
                )
                for i, part in enumerate(fresh._parts)
            ]
        except KeyError as error:
            raise ValueError(f"the state lacks {error}") from error
        vars(self).update(vars(fresh), _loss=loss, _tasks=tuple(loss.shape), _rounds=rounds)

    @entry_point
    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the prior and the state to one safetensors file.

        It replaces a file that a learner saved, and any other only with `overwrite`.
        """
        require_free(Path(path), overwrite or _holds_a_learner(Path(path)))
        tensor_files.save(Path(path), self.state_dict() | {"model": self._model.described()})

    @classmethod
    @entry_point
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """The learner that `save` wrote. Nothing in the file is run."""
        try:
            state = tensor_files.load(Path(path))[0]
            if int(state["format"]) != FORMAT:
                raise ValueError(f"it has format {int(state['format'])}, and not {FORMAT}")
            learner = cls._of(Model.from_description(state["model"]))
            learner.load_state_dict(state)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} cannot be read as a Learner: {error}") from error
        return learner


def _holds_a_learner(path: Path) -> bool:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return {"format", "model", "log_loss", "rounds"} <= set(file.keys())
    except (safetensors.SafetensorError, OSError):
        return False


def _log_weights(parts: list[Part]) -> Tensor:
    each = [part.gaussians.log_weights for part in parts]
    tasks = torch.broadcast_shapes(*(weights.shape[:-1] for weights in each))
    return torch.cat([weights.expand(*tasks, -1) for weights in each], -1)


def _log_mass(parts: list[Part]) -> Tensor:
    weights = _log_weights(parts)
    return weights[..., 0] if weights.shape[-1] == 1 else weights.logsumexp(-1)
