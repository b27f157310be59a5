"""Any module, with a Gaussian posterior over its weights."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.distributions import constraints
from torch.nn.modules.batchnorm import _NormBase

from torchbounds.bounds.plan import plan
from torchbounds.bounds.regret import kl_divergence
from torchbounds.devices import HOST
from torchbounds.nn.commitment import Commitment
from torchbounds.numerics.tensors import TensorLike, checked, result_dtype
from torchbounds.priors.base import Prior, center_and_spread
from torchbounds.tuning.tunable import Tunable

T = TypeVar("T")
_SMALL = 2**18  # Parameters with fewer weights share one call, where the prior allows.
_NOT_ZERO = 1e-30


class Stochastic(nn.Module):
    """The module with each weight drawn from Q = N(mean, width²), afresh at every call.

    The means are the module's own parameters, so `.module` is the network at its mean. The prior
    is about each weight's move from the value that it had when wrapped. Parameters that were
    frozen then stay as they are, and batch norm keeps the statistics that it had.

    Args:
        module: It is held, not copied.
        prior: A `Prior` or a `Tunable`, or a dictionary of them by the name of a parameter or a
            submodule. The longest name wins, and "" covers everything. A prior sees a parameter
            as a matrix with a row for each output, and its hyperparameters broadcast against that.
        width: Where the widths start, or a dictionary as for `prior`. None is the prior's scale.
    """

    def __init__(
        self,
        module: nn.Module,
        prior: Prior | Tunable | Mapping[str, Prior | Tunable],
        width: TensorLike | Mapping[str, TensorLike] | None = None,
    ) -> None:
        super().__init__()
        means = _trainable(module)
        priors: dict[str, Any] = _by_parameter(prior, means, "prior")
        widths = _by_parameter(width, means, "width")
        for name in means:
            if not isinstance(priors.get(name), Prior | Tunable):
                raise ValueError(
                    f"{name} needs a Prior or a Tunable, or else requires_grad=False; "
                    f"got {priors.get(name)!r:.80}"
                )
        distinct = list(dict.fromkeys(priors.values()))
        self.module, self._names = module, list(means)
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
            self.register_buffer(f"origin_{index}", mean.detach().clone())
            shares = mean.numel() < _SMALL and _is_the_same_for_every_weight(start)
            key = (which, (1, -1), mean.device) if shares else (which, shape, name)
            calls.setdefault(key, []).append(index)
        self._calls = [(which, shape, members) for (which, shape, _), members in calls.items()]
        self._commitment = Commitment(self._unpaid_for(), self.tunables)
        self._follow_the_weights()
        self.training = module.training
        self._hold_statistics()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The module's result under one draw of the weights, in evaluation mode too."""
        triples = zip(self._names, self._means(), self.log_widths, strict=True)
        drawn = {name: draw(mean, log_width.exp()) for name, mean, log_width in triples}
        return torch.func.functional_call(self.module, drawn, args, kwargs)

    def kl(self) -> Tensor:
        """KL(Q‖prior) over all the weights, in nats. No value is read back from the device."""
        return self._kl([_value(prior) for prior in self._priors], precise=False)

    def widths(self) -> dict[str, Tensor]:
        """Q's standard deviations, by the name of the module's parameter."""
        return {name: x.exp() for name, x in zip(self._names, self.log_widths, strict=True)}

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self._hold_statistics()
        return self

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

    def _means(self) -> list[Tensor]:
        paths = (name.split(".") for name in self._names)
        return [functools.reduce(getattr, path, self.module) for path in paths]  # type: ignore[misc]

    def _unpaid_for(self) -> dict[str, Tensor]:
        """The module's tensors that are not drawn."""
        every = itertools.chain(self.module.named_parameters(), self.module.named_buffers())
        drawn = set(self._names)
        return {name: tensor for name, tensor in every if name not in drawn}

    def _kl(self, priors: Sequence[Prior], precise: bool) -> Tensor:
        means, totals = self._means(), []
        for which, shape, members in self._calls:
            mean = _joined([means[i] for i in members], shape, precise)
            move = mean - _joined([getattr(self, f"origin_{i}") for i in members], shape, precise)
            width = _joined([self.log_widths[i].exp() for i in members], shape, precise)
            if any(name.endswith("spike") for name, _, _ in priors[which]._hyperparameters()):
                move = move + (move == 0) * _NOT_ZERO  # At 0 it would take Q for a point mass.
            totals.append(kl_divergence(priors[which], move, width, check=precise).sum())
        return sum((total.to(totals[0].device) for total in totals[1:]), totals[0])

    def _certified_kl(self) -> float:
        """The KL in float64, with the price of having moved any `Tunable`."""
        self._commitment.require_kept(self._unpaid_for(), self.tunables)
        rounded, price = self._commitment.priced(self.tunables)
        priors = [rounded[p] if isinstance(p, Tunable) else p for p in self._priors]
        return max(float(self._kl(priors, precise=True)), 0.0) + price


def draw(mean: Tensor, width: Tensor) -> Tensor:
    noise = torch.randn(mean.shape, dtype=result_dtype(mean), device=mean.device)
    return torch.addcmul(mean, width, noise).to(mean.dtype)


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
