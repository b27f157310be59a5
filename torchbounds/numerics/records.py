"""Frozen dataclasses as pytrees, so that vmap, grad and compile see the tensors inside them."""

import dataclasses
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from torch import Tensor
from torch.utils import _pytree as pytree

T = TypeVar("T")


class Count(int):
    """A whole number that a kernel takes as an argument, where others are compiled in."""


class Carried(NamedTuple):
    """A value that is of no use to a kernel, such as a matrix."""

    value: Any


_WRAPPERS: dict[type, dict[str, type | None]] = {}
_LEAF = "leaf"


def build(kind: type[T], values: dict[str, Any]) -> T:
    """An instance made without validation: a transform may fill it with gradients or axes."""
    record = object.__new__(kind)
    for name, value in values.items():
        object.__setattr__(record, name, value)
    return record


def changed(record: T, **changes: Any) -> T:
    """A copy with some fields replaced, without validation."""
    names = record.__dataclass_fields__  # type: ignore[attr-defined]
    values = {name: value for name, value in vars(record).items() if name in names}
    return build(type(record), values | changes)


def register(kind: type[Any], children: Iterable[str], **wrappers: type) -> None:
    """Make the named fields a class's pytree children. Other fields, and None, are structure.

    `wrappers` names the fields that `flatten` gives as a `Count` or as `Carried`.
    """
    children = tuple(children)
    names = tuple(field.name for field in dataclasses.fields(kind))
    _WRAPPERS[kind] = {name: wrappers.get(name) for name in names}

    def flatten(record: Any) -> tuple[list[Any], Any]:
        present = tuple(name for name in children if getattr(record, name) is not None)
        fixed = tuple((name, getattr(record, name)) for name in names if name not in present)
        return [getattr(record, name) for name in present], (present, fixed)

    def flatten_with_keys(record: Any) -> tuple[list[Any], Any]:
        values, context = flatten(record)
        keys = [pytree.GetAttrKey(name) for name in context[0]]
        return list(zip(keys, values, strict=True)), context

    def unflatten(values: Iterable[Any], context: Any) -> Any:
        present, fixed = context
        return build(kind, dict(zip(present, values, strict=True)) | dict(fixed))

    pytree.register_pytree_node(kind, flatten, unflatten, flatten_with_keys_fn=flatten_with_keys)


def flatten(value: Any, leaves: list[Any]) -> Hashable:
    """Append the leaves of nested records and tuples, and return the rest.

    This runs in every fused call, where torch's own pytrees would take longer than the launch.
    """
    kind: type = type(value)
    if (wrappers := _WRAPPERS.get(kind)) is not None:
        parts = []
        for name, wrapper in wrappers.items():
            part = getattr(value, name)
            parts.append(flatten(wrapper(part) if wrapper and part is not None else part, leaves))
        return kind, *parts
    if kind in (tuple, list):
        return kind, *[flatten(part, leaves) for part in value]
    if isinstance(value, Tensor) or kind in (Count, Carried) or hasattr(kind, "is_leaf"):
        leaves.append(value)
        return _LEAF
    return None, value


def unflatten(structure: Any, leaves: Iterator[Any]) -> Any:
    if structure is _LEAF:
        leaf = next(leaves)
        return leaf.value if isinstance(leaf, Carried) else leaf
    kind, *parts = structure
    if kind is None:
        return parts[0]
    values = [unflatten(part, leaves) for part in parts]
    if kind in (tuple, list):
        return kind(values)
    return build(kind, dict(zip(_WRAPPERS[kind], values, strict=True)))
