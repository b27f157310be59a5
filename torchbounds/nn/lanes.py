"""One call of a module for many examples and many draws, none of which can affect another.

The module sees one example and one draw. `vmap` runs it for all of them at once, with the examples
on one axis and the draws on another, so whatever no draw affects is computed once an example.
"""

import functools
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from torchbounds.nn.weights import draw

_READS = {"__bool__", "__int__", "__index__", "__float__", "item", "tolist", "is_nonzero"}
_WRITES = {"__setitem__", "__iand__", "__ior__", "__ixor__"}  # "+=" and its like come as "add_"
_ABOUT_SHAPE = {"__get__", "size", "dim", "numel", "__len__", "is_floating_point"}


# No `except Exception` in the module's code can swallow these two.
class MustBeDrawn(BaseException):
    """These matrices are used in a way that has no shortcut."""


class Diverged(BaseException):
    """The module read a value that differs between examples. Each group here agrees on it."""

    def __init__(self, groups: list[list[int]]) -> None:
        super().__init__()
        self.groups = groups


class Lanes(TorchFunctionMode):
    """Watches each operation of one call.

    It allows two things that `vmap` alone refuses: a branch on a value that all the examples agree
    on, and a write of drawn values to an undrawn tensor. It samples a matrix's outputs in place of
    its weights where that is exact. And it refuses a trainable tensor that is not drawn.
    """

    def __init__(self, means: Set[int], moments: Mapping[int, tuple[Tensor, Tensor]]) -> None:
        """`means` has the `id` of each parameter that is drawn, and `moments` the mean and the
        variance of each matrix to try a shortcut for.
        """
        super().__init__()
        self.examples_level: int | None = None
        self._means, self._unused = means, dict(moments)
        self._widened: dict[int, tuple[Tensor, Tensor]] = {}  # by id: a tensor and its successor
        # A blank is NaN, so a use that escapes notice can only count as an error.
        self.blanks = {
            index: mean.new_full((), torch.nan).expand_as(mean)
            for index, (mean, _) in moments.items()
        }
        self._index_of = {id(blank): index for index, blank in self.blanks.items()}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "requires_grad_" or func == Tensor.requires_grad.__set__:  # type: ignore[attr-defined]
            return args[0]  # Adapters ask this of activations, and nothing is trained here.
        if name in _ABOUT_SHAPE and not isinstance(fact := func(*args, **kwargs), Tensor):
            return fact
        if self._widened:
            args, kwargs = tree_map_only(Tensor, self._current, (args, kwargs))
        tensors = _tensors_among([*args, *kwargs.values()])
        if any(tensor.requires_grad or id(tensor) in self._means for tensor in tensors):
            raise ValueError(
                "the module uses a trainable tensor that was not drawn, such as a parameter kept "
                "in a plain list, or one unfrozen since the wrapping; a certificate would be void"
            )
        if blanks := [self._index_of[id(x)] for x in tensors if id(x) in self._index_of]:
            return self._sampled(func, blanks, args, kwargs)
        if name in _READS and _functorch.maybe_get_level(args[0]) == self.examples_level:
            return self._agreed(func, args[0])
        if _writes_in_place(name) and args and isinstance(args[0], Tensor):
            args = self._wide_enough(args[0], tensors), *args[1:]
        return func(*args, **kwargs)

    def _current(self, tensor: Tensor) -> Tensor:
        """The tensor that has taken this one's place, or else itself."""
        while id(tensor) in self._widened:
            tensor = self._widened[id(tensor)][1]
        if any(_storage(tensor) is _storage(old) for old, _ in self._widened.values()):
            raise RuntimeError("a view has missed a write to the tensor that it shows")
        return tensor

    def _wide_enough(self, target: Tensor, tensors: list[Tensor]) -> Tensor:
        """The target of a write, or a copy with every lane that the written values have."""
        wider = [tensor for tensor in tensors if not _levels(tensor) <= _levels(target)]
        if not wider:
            return target
        zeros = [tensor.new_zeros((), dtype=target.dtype, device=target.device) for tensor in wider]
        successor = functools.reduce(torch.add, zeros, target)
        self._widened[id(target)] = target, successor
        return successor

    def _sampled(self, func: Callable[..., Any], blanks: list[int], args: Any, kwargs: Any) -> Any:
        index = blanks[0]
        is_weight = len(blanks) == 1 and len(args) > 1 and args[1] is self.blanks[index]
        if is_weight and index in self._unused:
            (mean, variance), x = self._unused.pop(index), args[0]
            if func is functional.linear and x.numel() == x.shape[-1]:
                # For one vector, W x ~ N(mean x, variance x²).
                center = func(x, mean, *args[2:], **kwargs)
                return draw(center, func(x.square(), variance).sqrt())
            if func is functional.embedding and kwargs.get("max_norm") is None:
                return _looked_up(x, mean, variance)
        raise MustBeDrawn(*blanks)

    def _agreed(self, read: Callable[[Tensor], Any], tensor: Tensor) -> Any:
        assert self.examples_level is not None
        whole, axis = _functorch._unwrap_batched(tensor, self.examples_level)
        values = [read(part) for part in whole.cpu().unbind(axis or 0)]
        groups: dict[str, list[int]] = {}
        for example, value in enumerate(values):
            groups.setdefault(repr(value), []).append(example)
        if len(groups) > 1:
            raise Diverged(list(groups.values()))
        return values[0]


def in_lanes(
    call: Callable[[Sequence[Tensor]], Tensor], inputs: Sequence[Tensor], draws: int, lanes: Lanes
) -> Tensor:
    """`call` on each row of `inputs`, `draws` times each, of shape (examples, draws, …)."""
    counter = torch.empty(draws, device=inputs[0].device)

    def all_draws(*example: Tensor) -> Tensor:
        if len(inputs[0]) > 1:
            lanes.examples_level = _functorch.maybe_get_level(example[0])
        alone = [part[None] for part in example]
        return torch.vmap(lambda _: call(alone), randomness="different")(counter)

    if len(inputs[0]) == 1:  # Plain tensors allow any code that no draw affects.
        return all_draws(*(part[0] for part in inputs))[None]
    return torch.vmap(all_draws, randomness="different")(*inputs)


def _looked_up(tokens: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    """A draw of just the rows that are looked up. A token that recurs gets the same row."""
    flat = tokens.flatten()
    slots = torch.searchsorted(flat.sort().values, flat.contiguous())
    noise = torch.randn(len(flat), mean.shape[1], dtype=mean.dtype, device=mean.device)
    rows = torch.addcmul(mean[flat], variance[flat].sqrt(), noise[slots])
    return rows.reshape(*tokens.shape, mean.shape[1])


def _writes_in_place(name: str) -> bool:
    return name in _WRITES or (name.endswith("_") and not name.endswith("__"))


def _levels(tensor: Tensor) -> set[int]:
    """The levels of `vmap` over which it varies."""
    if not _functorch.is_batchedtensor(tensor):
        return set()
    return {_functorch.maybe_get_level(tensor), *_levels(_functorch.get_unwrapped(tensor))}


def _storage(tensor: Tensor) -> torch.UntypedStorage:
    return torch.func.debug_unwrap(tensor).untyped_storage()


def _tensors_among(arguments: Sequence[Any]) -> list[Tensor]:
    tensors = []
    for argument in arguments:
        if isinstance(argument, Tensor):
            tensors.append(argument)
        elif isinstance(argument, list | tuple):
            tensors += _tensors_among(argument)
    return tensors
