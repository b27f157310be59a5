"""A network's outputs when every example has a draw of the weights to itself."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torchbounds.devices import is_out_of_memory
from torchbounds.nn.stochastic import Stochastic, draw
from torchbounds.numerics.tensors import result_dtype

_VALUES_AT_ONCE = {"cpu": 2**22}
_DEVICE_VALUES = 2**27
_FEWEST_VALUES = 2**10  # An example counts as at least this, for its activations.


class _UsedOtherwise(Exception):
    """A matrix did more than multiply one vector, so it must really be drawn."""


class _UsedOnce(Tensor):
    """Stands for a matrix W that multiplies one vector x, and is used for nothing else.

    Then W x ~ N(mean x, width² x²) exactly, at the cost of a draw for each output. Its own values
    are NaN, so a use that escapes notice can only count as an error.
    """

    label: str
    moments: tuple[Tensor, Tensor] | None

    @classmethod
    def of(cls, label: str, mean: Tensor, variance: Tensor) -> "_UsedOnce":
        blank = mean.new_full((), torch.nan).expand_as(mean).as_subclass(cls)
        blank.label, blank.moments = label, (mean, variance)
        return blank

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        used = [leaf for leaf in leaves if isinstance(leaf, cls)]
        if func is functional.linear and len(used) == 1 and len(args) > 1 and args[1] is used[0]:
            (moments, used[0].moments), x = (used[0].moments, None), args[0]
            if moments is not None and x.numel() == x.shape[-1]:
                center = func(x, moments[0], *args[2:], **kwargs or {})
                return draw(center, func(x.square(), moments[1]).sqrt())
        elif getattr(func, "__name__", "") == "__get__":  # such as its shape or dtype
            found = super().__torch_function__(func, types, args, kwargs)
            if not isinstance(found, Tensor):
                return found
        raise _UsedOtherwise(*(matrix.label for matrix in used))


class Draws:
    """Each example goes through the module alone, so none can affect another's result.

    It takes the fastest way that the module allows: sampling a linear layer's outputs, `vmap` over
    real draws, or a loop. Which one depends on shapes and code, and never on what was drawn.
    """

    def __init__(self, model: Stochastic) -> None:
        self.module = model.module
        self.widths = {name: width.detach() for name, width in model.widths().items()}
        self.means = {k: v.detach() for k, v in zip(self.widths, model._means(), strict=True)}
        # In half precision a draw's rounding matters, so the outputs are not Gaussian.
        matrices = [k for k, v in self.means.items() if v.ndim == 2 and v.dtype == result_dtype(v)]
        self.variances = {name: self.widths[name].square() for name in matrices}
        self.is_batched = True

    def __call__(self, x: Tensor, first: int, stop: int) -> Tensor:
        """The outputs for x[i % len(x)] from i = first, as far towards `stop` as fits at once."""
        with torch.enable_grad():  # Nothing that is drawn has a gradient, so this records nothing.
            outputs = self._outputs(x.detach(), first, stop)
        if outputs.requires_grad:
            raise ValueError(
                "the module uses a trainable tensor that was not drawn, such as a parameter kept "
                "in a plain list, or one unfrozen since the wrapping; a certificate would be void"
            )
        return outputs

    def _outputs(self, x: Tensor, first: int, stop: int) -> Tensor:
        def some() -> Tensor:
            last = min(stop, first + self._room(x))
            return x[torch.arange(first, last, device=x.device) % len(x)]

        while self.is_batched:
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "There is a performance drop")
                    return torch.vmap(self._alone, randomness="different")(some())
            except _UsedOtherwise as signal:
                self.variances = {k: v for k, v in self.variances.items() if k not in signal.args}
            except RuntimeError as error:  # If the fault is the module's, the loop meets it too.
                if is_out_of_memory(error):
                    raise
                self.is_batched, self.variances = False, {}
        return torch.stack([self._alone(example) for example in some()])

    def _room(self, x: Tensor) -> int:
        drawn = sum(len(v) if k in self.variances else v.numel() for k, v in self.means.items())
        each = max(_FEWEST_VALUES, drawn + x[0].numel())
        return max(1, _VALUES_AT_ONCE.get(x.device.type, _DEVICE_VALUES) // each)

    def _alone(self, example: Tensor) -> Tensor:
        weights = {
            name: _UsedOnce.of(name, mean, self.variances[name])
            if name in self.variances
            else draw(mean, self.widths[name])
            for name, mean in self.means.items()
        }
        output = torch.func.functional_call(self.module, weights, (example[None],))
        if not isinstance(output, Tensor) or output.squeeze().ndim > 1:
            found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise ValueError(
                "the module must give a tensor of scores, (examples, classes), or one logit an "
                f"example; for one example it gave {found}"
            )
        return output.reshape(-1)
