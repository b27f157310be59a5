"""Any module, with a Gaussian posterior over its weights."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.distributions import constraints
from torch.nn.modules.batchnorm import _NormBase

from torchbounds.bounds.plan import plan
from torchbounds.bounds.regret import kl_divergence
from torchbounds.devices import HOST
from torchbounds.nn import commitment, modes, parallel, recomputing
from torchbounds.nn.weights import Holding, Place, draw, places, submodule
from torchbounds.numerics.tensors import TensorLike, checked, result_dtype
from torchbounds.priors.base import Prior, center_and_spread
from torchbounds.tuning.tunable import Tunable

T = TypeVar("T")
_SMALL = 2**18  # Parameters with fewer weights share one call, where the prior allows.
_NOT_ZERO = 1e-30


class Stochastic(nn.Module):
    """The module with each weight drawn from Q = N(mean, width²), afresh at every call.

    The means are the module's own parameters, so `.module` is the network at its mean. The prior
    is about each weight's move from its origin, the value that it had when it was first wrapped.
    Frozen parameters, batch norm's statistics and an embedding's padding row stay as they were.

    Args:
        module: It is held, not copied. A `Stochastic` stands for the module inside it.
        prior: A `Prior` or a `Tunable`, or a dictionary of them by the name of a parameter or a
            submodule. The longest name wins, and "" covers everything. A prior sees a parameter
            as a matrix with a row for each output, and its hyperparameters broadcast against that.
        width: Where the widths start, or a dictionary as for `prior`. None is the prior's scale.
        recenter: Forget any earlier wrapping of the module or of a `Tunable`, so that the origins
            are today's weights. That is valid only if they have not seen the rows to be certified.

    Example:
        >>> model = tb.nn.Stochastic(torch.nn.Linear(2, 1), tb.Gaussian(1.0), width=0.5)
        >>> round(model.kl().item(), 3)  # 3 weights × (ln 2 + 0.5²/2 − ½)
        0.954
    """

    module: nn.Module

    def __init__(
        self,
        module: nn.Module,
        prior: Prior | Tunable | Mapping[str, Prior | Tunable],
        width: TensorLike | Mapping[str, TensorLike] | None = None,
        *,
        recenter: bool = False,
    ) -> None:
        super().__init__()
        module = module.module if isinstance(module, Stochastic) else module
        means = _trainable(module)
        priors: dict[str, Any] = _by_parameter(prior, means, "prior")
        widths = _by_parameter(width, means, "width")
        for name in means:
            if not isinstance(priors.get(name), Prior | Tunable):
                raise ValueError(
                    f"{name} needs a Prior or a Tunable, or else requires_grad=False; "
                    f"got {priors.get(name)!r:.80}"
                )
        distinct, every = list(dict.fromkeys(priors.values())), places(module)
        self.module, self._names = module, list(means)
        self._places = [every[name][1] for name in means]
        self._padding = [_padding_rows(module, where) for where in self._places]
        self.log_widths = nn.ParameterList()
        self.tunables = nn.ModuleList(p for p in distinct if isinstance(p, Tunable))
        self._priors = [p if isinstance(p, Tunable) else _copy(p) for p in distinct]
        calls: dict[tuple[int, tuple[int, ...], object], list[int]] = {}
        for index, (name, mean) in enumerate(means.items()):
            which = distinct.index(priors[name])
            start = _copy(_value(priors[name]))
            try:
                shape = _shape_for(start, mean)
                self.log_widths.append(_log_width(widths.get(name), start, mean, shape))
            except ValueError as error:
                raise ValueError(f"{name}, of shape {tuple(mean.shape)}: {error}") from error
            is_small = mean.numel() < _SMALL and not self._padding[index]
            shares = is_small and _is_the_same_for_every_weight(start)
            key = (which, (1, -1), mean.device) if shares else (which, shape, name)
            calls.setdefault(key, []).append(index)
        self._calls = [(which, shape, members) for (which, shape, _), members in calls.items()]
        self._commit(recenter)
        self._follow_the_weights()
        self.register_load_state_dict_post_hook(Stochastic._leave_marks)
        self._has_shared_buffers = False
        self.training = module.training
        self._hold_statistics()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The module's result under one draw of the weights, in evaluation mode too."""
        wrapper = parallel.enclosing()
        if wrapper is not None and not (wrapper.broadcast_buffers or self._has_shared_buffers):
            parallel.share_buffers(self, wrapper)
            self._has_shared_buffers = True
        drawn = [draw(mean, width) for mean, width in self._moments()]
        if wrapper is not None and wrapper.find_unused_parameters:
            zero = parallel.zero_from_every_parameter(self)
            drawn = [weight + zero.to(weight) for weight in drawn]
        holding = Holding(self.module, self._places, drawn)
        with holding:
            output = self.module(*args, **kwargs)
        holding.derive_from_the_means()
        # A compiled graph passes the draw to its own checkpoints.
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            recomputing.keep_the_draw(self.module, self._places, self._means, drawn, output)
        return output

    def kl(self) -> Tensor:
        """KL(Q‖prior) over all the weights, in nats. No value is read back from the device."""
        return self._kl([_value(prior) for prior in self._priors], precise=False)

    def widths(self) -> dict[str, Tensor]:
        """Q's standard deviations, by the name of the module's parameter."""
        return {name: width for name, (_, width) in zip(self._names, self._moments(), strict=True)}

    def train(self, mode: bool = True) -> Self:
        if mode:
            super().train(mode)
            self._hold_statistics()
        else:
            modes.set_to_evaluate(self.module)
            self.training = False
            for part in self.children():
                if part is not self.module:
                    part.eval()
        return self

    def _commit(self, recenter: bool) -> None:
        modes.unfold(self.module)
        if recenter:
            commitment.forget(self)
        elif any(isinstance(part, Stochastic) for part in self.module.modules()):
            raise ValueError(
                "the module holds a Stochastic, whose widths may have learned from the rows to be "
                "certified; use that one's .module, or pass recenter=True if they have not"
            )
        origins = commitment.origins(self.module, self._names)
        for index, origin in enumerate(origins):
            self.register_buffer(f"origin_{index}", origin)
        self._commitment = commitment.Commitment(self.module, self.tunables, self._names)
        if not all(
            x.is_meta or torch.equal(x, y) for x, y in zip(origins, self._means(), strict=True)
        ):
            warnings.warn(
                "this network has moved since it was first wrapped, so the prior stays centred "
                "where it was then; if it has seen none of the rows to be certified, pass "
                "recenter=True",
                stacklevel=3,
            )

    def _leave_marks(self, *_: Any) -> None:
        origins = [self._origin(index) for index in range(len(self._names))]
        self._commitment.leave_marks(self.module, self.tunables, origins)

    def _hold_statistics(self) -> None:
        """Statistics learned from the certified rows would be parameters that no KL pays for."""
        for part in self.module.modules():
            if isinstance(part, _NormBase) and part.track_running_stats:
                part.eval()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._follow_the_weights()
        return self

    def _follow_the_weights(self) -> None:
        """Fixed priors keep their precision, which Apple's GPUs could not hold."""
        place = self.log_widths[0].device if self.log_widths[0].is_cuda else HOST
        self._priors = [p.to(place) if isinstance(p, Prior) else p for p in self._priors]
        self._leave_marks()

    def _origin(self, index: int) -> Tensor:
        return getattr(self, f"origin_{index}")

    def _means(self) -> list[Tensor]:
        held = [getattr(submodule(self.module, path), name) for (path, name), *_ in self._places]
        return [recomputing.mean_behind(weight) for weight in held]

    def _moments(self) -> list[tuple[Tensor, Tensor]]:
        """Q's mean and width for each parameter. A padding row is always its origin."""
        moments = []
        for index, (mean, log_width) in enumerate(zip(self._means(), self.log_widths, strict=True)):
            width = log_width.exp()
            if self._padding[index]:
                is_padding = self._is_padding(index, mean)[:, None]
                mean = torch.where(is_padding, self._origin(index), mean)
                width = torch.where(is_padding, 0.0, width)
            moments.append((mean, width))
        return moments

    def _is_padding(self, index: int, rows: Tensor) -> Tensor:
        numbers = torch.arange(len(rows), device=rows.device)
        return torch.stack([numbers == row for row in self._padding[index]]).any(0)

    def _kl(self, priors: Sequence[Prior], precise: bool) -> Tensor:
        means, totals = self._means(), []
        for which, shape, members in self._calls:
            mean = _joined([means[i] for i in members], shape, precise)
            move = mean - _joined([self._origin(i) for i in members], shape, precise)
            width = _joined([self.log_widths[i].exp() for i in members], shape, precise)
            if any(name.endswith("spike") for name, _, _ in priors[which]._hyperparameters()):
                move = move + (move == 0) * _NOT_ZERO  # At 0 it would take Q for a point mass.
            kl = kl_divergence(priors[which], move, width, check=precise)
            # Where the prior ties the rows together, a padding row is paid for with the rest.
            if self._padding[members[0]] and kl.shape == shape[:1]:
                kl = torch.where(self._is_padding(members[0], kl), 0.0, kl)
            totals.append(kl.sum())
        return sum((total.to(totals[0].device) for total in totals[1:]), totals[0])

    def _certified_kl(self) -> float:
        """The KL in float64, with the price of having moved any `Tunable`."""
        rounded, price = self._commitment.priced(self.tunables)
        priors = [rounded[p] if isinstance(p, Tunable) else p for p in self._priors]
        return max(float(self._kl(priors, precise=True)), 0.0) + price


def _padding_rows(module: nn.Module, where: list[Place]) -> list[int]:
    """The rows of a parameter that some embedding uses for padding."""
    owners = [submodule(module, path) for path, name in where if name in ("weight", "weight_orig")]
    tables = [owner for owner in owners if isinstance(owner, nn.Embedding | nn.EmbeddingBag)]
    return sorted({table.padding_idx for table in tables if table.padding_idx is not None})


def _joined(parts: list[Tensor], shape: tuple[int, ...], precise: bool) -> Tensor:
    whole = parts[0] if len(parts) == 1 else torch.cat([part.flatten() for part in parts])
    if precise:
        return (whole.cpu() if whole.is_mps else whole).double().reshape(shape)
    return whole.to(result_dtype(whole)).reshape(shape)


def _value(prior: Prior | Tunable) -> Prior:
    return prior() if isinstance(prior, Tunable) else prior


def _copy(prior: Prior) -> Prior:
    return prior._map(lambda name, value, declared: value.detach().clone())


def _trainable(module: nn.Module) -> dict[str, nn.Parameter]:
    if not isinstance(module, nn.Module):
        raise ValueError(f"module must be a torch.nn.Module; got {module!r:.80}")
    for name, parameter in module.named_parameters():
        if isinstance(parameter, nn.UninitializedParameter):
            raise ValueError(f"{name} has no value yet; call the module once before wrapping it")
        if parameter.requires_grad and parameter.is_complex():
            raise ValueError(f"{name} must be real; got dtype {parameter.dtype}")
    found = {name: x for name, x in module.named_parameters() if x.requires_grad and x.numel()}
    if not found:
        raise ValueError("the module has no parameter that requires a gradient, so nothing to draw")
    return found


def _by_parameter(given: T | Mapping[str, T], names: Mapping[str, Any], what: str) -> dict[str, T]:
    def covers(key: str, name: str) -> bool:
        return key in ("", name) or name.startswith(f"{key}.")

    entries: Mapping[str, T] = given if isinstance(given, Mapping) else {"": given}
    for key in entries:
        if not any(covers(key, name) for name in names):
            raise ValueError(
                f"{what} names {key!r}, but the trainable parameters are {', '.join(names):.300}"
            )
    keys = {name: [key for key in entries if covers(key, name)] for name in names}
    return {name: entries[max(found, key=len)] for name, found in keys.items() if found}


def _weight_shapes(prior: Prior) -> list[torch.Size]:
    return [declared.weights_shape(value) for _, value, declared in prior._hyperparameters()]


def _is_the_same_for_every_weight(prior: Prior) -> bool:
    return prior.factorized and all(len(shape) == 0 for shape in _weight_shapes(prior))


def _shape_for(prior: Prior, mean: Tensor) -> tuple[int, ...]:
    """A row for each output, unless the hyperparameters have a convolution's own axes."""
    rows = len(mean) if mean.ndim > 1 else 1
    is_own = mean.ndim > 2 and any(len(shape) > 2 for shape in _weight_shapes(prior))
    shape = tuple(mean.shape) if is_own else (rows, mean.numel() // rows)
    layout = plan(prior, shape, None, "exact", None, torch.float64, HOST).layout
    if (*layout.batch, *layout.row) != shape:
        raise ValueError(f"its prior is for weights of shape {(*layout.batch, *layout.row)}")
    return shape


def _log_width(
    given: TensorLike | None, prior: Prior, mean: Tensor, shape: tuple[int, ...]
) -> nn.Parameter:
    if given is None:
        like = torch.empty(shape, dtype=torch.float64, device=HOST)
        width = center_and_spread(prior.to(HOST), like)[1].reshape(mean.shape)
    else:
        width = checked(given, "width", constraints.positive).detach()
    try:
        logs = width.log().expand(mean.shape)
    except RuntimeError:
        raise ValueError(f"its width has shape {tuple(width.shape)}") from None
    return nn.Parameter(torch.empty_like(mean, dtype=result_dtype(mean)).copy_(logs))
