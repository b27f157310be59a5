"""Evaluation mode, without letting a layer fold its means into its other weights.

A LoRA layer does that in its `train(False)`, and from then on ignores its draws. So a layer whose
`train` computes with a parameter has only its flag set.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves


def set_to_evaluate(module: nn.Module) -> None:
    def guarded(layer: nn.Module, mode: bool = True) -> nn.Module:
        return layer if _set_without_folding(layer, mode) else nn.Module.train(layer, mode)

    layers = _with_their_own_train(module)
    for layer in layers:
        vars(layer)["train"] = functools.partial(guarded, layer)
    try:
        module.eval()
    finally:
        for layer in layers:
            del vars(layer)["train"]


def unfold(module: nn.Module) -> None:
    """Undo any folding that `eval()` has already done, and leave every mode as it is."""
    for layer in reversed(_with_their_own_train(module)):  # the innermost first
        if not layer.training:
            attributes = [(vars(part), dict(vars(part))) for part in layer.modules()]
            with keeping_what_is_frozen(layer):
                is_folded = not _set_without_folding(layer, True)
            for held, before in attributes:
                held.clear()
                held.update(before)
            if is_folded:
                layer.train()
                for held, before in attributes:
                    held["training"] = before["training"]


@contextlib.contextmanager
def keeping_what_is_frozen(module: nn.Module) -> Iterator[None]:
    """A layer's own `train` may freeze or thaw its parameters."""
    flags = [(parameter, parameter.requires_grad) for parameter in module.parameters()]
    try:
        yield
    finally:
        for parameter, flag in flags:
            parameter.requires_grad_(flag)


def _with_their_own_train(module: nn.Module) -> list[nn.Module]:
    overriding = (part for part in module.modules() if type(part).train is not nn.Module.train)
    return [part for part in overriding if "train" not in vars(part)]


def _set_without_folding(layer: nn.Module, mode: bool) -> bool:
    """Call the layer's own `train`. If that reaches for a parameter, stop it and return False."""
    before = dict(vars(layer))
    try:
        with _NoParameters():
            type(layer).train(layer, mode)
    except _Folding:
        vars(layer).update(before)
        return False
    return True


class _Folding(BaseException):
    """No `except Exception` in the layer's code can swallow this."""


class _NoParameters(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__" and not isinstance(fact := func(*args), Tensor):
            return fact
        is_freezing = name in ("__set__", "requires_grad_", "__hash__")
        if not is_freezing and any(
            isinstance(x, nn.Parameter) for x in tree_leaves((args, kwargs))
        ):
            raise _Folding
        return func(*args, **kwargs)
