"""What a formula needs beyond torch's own functions: loops, tables and bounds on rounding.

Each is written here for tensors. A traced formula's values have methods of the same names.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from torchbounds.numerics.tensors import (
    concrete,
    everywhere,
    is_recording,
    readable,
    sum_features,
    widened,
)

F = TypeVar("F", bound=Callable[..., Any])
_ROUNDING = 2.0**-21  # eight float32 roundings: a few in a term, and a few before its sum widens
_BLIND_STEPS = 30  # where no value may be read, so that a loop cannot tell when it is done


class LookupTable:
    """Entries of a few terms each, as a tensor of shape (terms, *entries). `terms` is 2ᵏ."""

    is_leaf = True

    def __init__(self, terms: Tensor) -> None:
        self.terms = terms


def _primitive(on_tensors: F) -> F:
    @functools.wraps(on_tensors)
    def either(first: Any, *rest: Any) -> Any:
        if isinstance(first, Tensor):
            return on_tensors(first, *rest)
        return getattr(first, on_tensors.__name__)(*rest)

    return cast(F, either)


@_primitive
def is_narrow(x: Tensor) -> bool:
    """Whether x is computed in float32, as only a kernel's values for each weight can be."""
    return False


@_primitive
def precise(x: Tensor) -> Tensor:
    """x, in a formula that float32 cannot carry."""
    return x


def rounding(*values: Tensor) -> float:
    """A bound on the relative error of a few steps of arithmetic on these values."""
    return _ROUNDING if any(map(is_narrow, values)) else 0.0


def sum_up(terms: Tensor, features: int, sizes: Callable[[], Tensor] | None = None) -> Tensor:
    """The sum over the features, kept, plus a bound on its rounding.

    `sizes` gives the magnitudes that each term's error is relative to. By default that is the
    term itself, which must then not be negative.
    """
    if not is_narrow(terms):
        return sum_features(terms, features)
    if sizes is None:
        return terms.sum(-1, keepdim=True) * (1 + _ROUNDING)
    return (terms + _ROUNDING * sizes().detach()).sum(-1, keepdim=True)


@_primitive
def surrogate(value: Tensor, proxy: Tensor) -> Tensor:
    """The first's value, with the second's derivatives."""
    return value.detach() + (proxy - proxy.detach())


@_primitive
def slopes(x: Tensor, function: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """The first two derivatives of Σ function(x) in each element of x, which must not interact."""

    def first(at: Tensor) -> tuple[Tensor, Tensor]:
        slope = torch.func.grad(lambda t: function(t).sum())(at)
        return slope.sum(), slope

    second, slope = torch.func.grad(first, has_aux=True)(x)
    return slope, second


@_primitive
def iterate(
    first: Tensor,
    others: Sequence[Tensor],
    step: Callable[..., Sequence[Tensor]],
    most: int,
    rough: bool = False,
) -> list[Tensor]:
    """Repeat (*state, done) = step(*state) on each element until it is done, or `most` times.

    The result has no derivatives. If it may be `rough`, a float32 kernel finds it in float32.
    """
    state, done = [x.detach() for x in (first, *others)], first.new_zeros((), dtype=torch.bool)
    for count in range(1, most + 1):
        *following, finished = (x.detach() for x in step(*state))
        state = [torch.where(done, old, new) for old, new in zip(state, following, strict=True)]
        done = done | finished
        blind = readable(done) is None and count >= _BLIND_STEPS
        only_shapes = concrete(done) is None and (
            torch.compiler.is_compiling() or not is_recording()
        )
        if blind or only_shapes or everywhere(done):
            break
    return state


@_primitive
def sum_over(count: Tensor, terms: Callable[[Tensor], Sequence[Tensor]], most: int) -> list[Tensor]:
    """The sums of terms(k) for k = 0, 1, …, below each element's own count and below `most`.

    `count` has as many axes as the terms. On tensors, k lies along a new first axis.
    """
    count, known = count.detach(), readable(count)
    if known is not None and known.numel():
        most = min(most, max(1, math.ceil(known.nan_to_num(0).max())))
    k = torch.arange(most, dtype=count.dtype, device=count.device).view(-1, *(1,) * count.ndim)
    # An element past its count repeats its first term, which keeps its derivatives finite.
    counted = k < count
    return [torch.where(counted, term, 0.0).sum(0) for term in terms(torch.where(counted, k, 0.0))]


@_primitive
def look_up(index: Tensor, table: LookupTable) -> list[Tensor]:
    """The terms of each index's entry. An index out of range, or NaN, gives the first entry."""
    entries = table.terms.flatten(1)
    known = (index >= 0) & (index < entries.shape[1])
    return list(entries[:, torch.where(known, index, 0.0).long()])


@_primitive
def row_index(like: Tensor) -> Tensor:
    """Each row's number, counting through all of the batch axes."""
    rows = torch.arange(like.shape[:-1].numel(), dtype=torch.float64, device=like.device)
    return rows.view(*like.shape[:-1], 1)


@_primitive
def column_index(like: Tensor) -> Tensor:
    return torch.arange(like.shape[-1], dtype=torch.float64, device=like.device)


@_primitive
def take_tasks(values: Tensor, tasks: list[int]) -> Tensor:
    return values.index_select(-2, whole_numbers(tasks, values.device))


@_primitive
def task_sums(values: Tensor, groups: list[int], count: int) -> Tensor:
    """The sum of each group's tasks, along axis −2."""
    blank = values.new_zeros(*values.shape[:-2], count, values.shape[-1])
    return blank.index_add(-2, whole_numbers(groups, values.device), values)


def whole_numbers(values: Sequence[int], device: torch.device) -> Tensor:
    return widened(torch.from_numpy(np.array(values, np.float64)), device).long()


@_primitive
def exponent(x: Tensor) -> Tensor:
    """⌊log₂ x⌋ for x > 0."""
    return torch.frexp(x.detach()).exponent.to(x.dtype) - 1


@_primitive
def power_of_two(k: Tensor) -> Tensor:
    return torch.exp2(k.detach())


def polynomial(x: Tensor, coefficients: Sequence[Tensor]) -> Tensor:
    """Horner's rule, for coefficients from the constant upward."""
    total = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = torch.addcmul(coefficient, total, x)
    return total
