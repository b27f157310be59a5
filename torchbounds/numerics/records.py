"""Frozen dataclasses as pytrees, so that vmap, grad and compile see the tensors inside them."""

import dataclasses
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from torch import Tensor
from torch.compiler import is_compiling
from torch.utils import _pytree as pytree

T = TypeVar("T")


class Count(int):
    """A whole number that a kernel takes as an argument, where others are compiled in."""


class Carried(NamedTuple):
    """A value that is of no use to a kernel, such as a matrix."""

    value: Any


class _Fields(NamedTuple):
    """A registered class's fields, as `flatten` reads them."""

    names: tuple[str, ...]
    wrappers: tuple[tuple[str, type | None], ...]  # for those that may hold leaves
    plain: tuple[str, ...]
    read_plain: Callable[[Any], Any]  # gives the class, and then those values


_FIELDS: dict[type, _Fields] = {}
_LEAF = "leaf"


def build(kind: type[T], values: dict[str, Any]) -> T:
    """An instance made without validation: a transform may fill it with gradients or axes."""
    record = object.__new__(kind)
    if not is_compiling():  # Several are built in every call, and this is five times as quick.
        record.__dict__.update(values)
        return record
    for name, value in values.items():
        object.__setattr__(record, name, value)
    return record


def changed(record: T, **changes: Any) -> T:
    """A copy with some fields replaced, without validation."""
    known = _FIELDS.get(type(record))
    names = known.names if known else [x.name for x in dataclasses.fields(record)]  # type: ignore[arg-type]
    return build(type(record), {name: getattr(record, name) for name in names} | changes)


def register(kind: type[Any], children: Iterable[str], **wrappers: type) -> None:
    """Make the named fields a class's pytree children. Other fields, and None, are structure.

    `wrappers` names the fields that `flatten` gives as a `Count` or as `Carried`.
    """
    children = tuple(children)
    names = tuple(field.name for field in dataclasses.fields(kind))
    nested = {name: wrappers.get(name) for name in names if name in (*children, *wrappers)}
    plain = tuple(name for name in names if name not in nested)
    # With one name alone, attrgetter would give a bare value and not a tuple.
    read_plain = operator.attrgetter("__class__", *plain) if plain else lambda _: (kind,)
    _FIELDS[kind] = _Fields(names, tuple(nested.items()), plain, read_plain)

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
    if isinstance(value, Tensor):
        leaves.append(value)
        return _LEAF
    kind: type = type(value)
    if (fields := _FIELDS.get(kind)) is not None:
        parts = [kind, fields.read_plain(value)]
        for name, wrapper in fields.wrappers:
            part = getattr(value, name)
            parts.append(
                part if part is None else flatten(wrapper(part) if wrapper else part, leaves)
            )
        return tuple(parts)
    if kind is tuple or kind is list:
        return kind, *[flatten(part, leaves) for part in value]
    if kind is Count or kind is Carried or hasattr(kind, "is_leaf"):
        leaves.append(value)
        return _LEAF
    return None, value


def unflatten(structure: Any, leaves: Iterator[Any]) -> Any:
    if structure is _LEAF:
        leaf = next(leaves)
        return leaf.value if type(leaf) is Carried else leaf
    if structure is None:
        return None
    kind, *parts = structure
    if kind is None:
        return parts[0]
    if kind is tuple or kind is list:
        return kind([unflatten(part, leaves) for part in parts])
    fields, ((_, *plain), *nested) = _FIELDS[kind], parts
    values = dict(zip(fields.plain, plain, strict=True))
    for (name, _), part in zip(fields.wrappers, nested, strict=True):
        values[name] = unflatten(part, leaves)
    return build(kind, values)
