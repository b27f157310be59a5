"""A module's plain attributes as they were when it was wrapped.

A tensor in a list or a threshold in a float can learn from the certified rows, and no KL pays for
that. But a cache or a counter changes too, and does no harm. So a certificate is always computed
with the attributes put back, and holds for today's module only if that gives the same scores.

A record is made of built-in types and tensors, so a pickled module loads without this package. It
is a scalar, a copy of a tensor or an array, or a tuple: a kind, then a record of each member or
None, and then for a function the function itself.
"""

import collections
import enum
import functools
import types
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from torchbounds.nn import holdings
from torchbounds.nn.fingerprints import fingerprint
from torchbounds.nn.holdings import ABSENT, ARRAYS, SCALARS, Members

# Tensors that are registered have fingerprints, and torch's other bookkeeping changes no score.
_LEFT_OUT = set(vars(nn.Module())) - {"_modules", "_forward_hooks", "_forward_pre_hooks"}
_CLOSED = "an object that is not looked into"  # such as a device, a lock or a logger
_REBUILT = {kind.__name__: kind for kind in (list, tuple, dict, set, collections.OrderedDict)}


class Changed(ValueError):
    def __init__(self, *names: str) -> None:
        listed = " and ".join(f"{name} has changed" for name in names[:6])
        others = f", like {len(names) - 6} more," if len(names) > 6 else ""
        super().__init__(
            f"{listed}{others} since the network was first wrapped, and no KL pays for that, so a "
            "certificate would be void; keep it fixed, or settle it on other rows and then wrap "
            "with recenter=True"
        )


def record(module: nn.Module) -> dict[str, Members]:
    """A record of each submodule's attributes, by the submodule's name."""
    registered = holdings.registered(module)
    done: dict[tuple[int, bool], tuple[Any, Any]] = {}  # with the value, to keep its id in use

    def recorded(value: Any, is_outside: bool) -> Any:
        # A program's own text has no place in a module that may be saved.
        is_left_out = is_outside and not isinstance(value, float | int | np.number | None)
        if isinstance(value, (*SCALARS, enum.Enum)) and not is_left_out:
            return value
        if (key := (id(value), is_outside)) not in done:
            if isinstance(value, ARRAYS) and id(value) not in registered:
                done[key] = value, _copy(value)
            elif id(value) in registered or (held := holdings.members(value)) is None:
                done[key] = value, (_kind(value, registered), None)
            else:
                done[key] = value, (_kind(value, registered), inner := {}, *_while_running(value))
                is_outside = is_outside or holdings.is_code(value)
                inner.update({name: recorded(x, is_outside) for name, x in held.items()})
        return done[key][1]

    return {
        name: {key: recorded(value, False) for key, value in _plain(part).items()}
        for name, part in module.named_modules()
    }


class Rewinding:
    """The edits that would put a module's attributes back as recorded.

    Attributes:
        names: The attributes that have changed.

    Raises:
        Changed: If one cannot be put back, such as a layer that was replaced by another kind.
    """

    def __init__(self, module: nn.Module, records: dict[str, Members]) -> None:
        self.names: list[str] = []
        self._edits: list[tuple[Any, Members]] = []
        self._registered = holdings.registered(module)
        self._device = next(module.parameters()).device
        self._done: dict[tuple[int, int], Any] = {}
        parts = dict(module.named_modules())
        if added_or_removed := parts.keys() ^ records.keys():
            raise Changed(*sorted(added_or_removed))
        for name, part in parts.items():
            now = _plain(part)
            layers_then, layers_now = records[name]["_modules"][1], holdings.members(part._modules)
            if list(layers_then) != list(layers_now or ()):
                raise Changed(name or "the list of layers")
            then = self._members(records[name], now, name, is_outside=False)
            if holdings.differing(now, then):
                left_out = {key: value for key, value in vars(part).items() if key in _LEFT_OUT}
                self._edits.append((part, left_out | then))

    def apply(self) -> None:
        for owner, wanted in self._edits:
            holdings.put(owner, wanted)

    def _members(self, records: Members, now: Members, path: str, is_outside: bool) -> Members:
        then = {}
        for key in records | now:
            name = holdings.joined(path, key)
            old, new = records.get(key, ABSENT), now.get(key, ABSENT)
            if self._is_in_place(old, new):
                then[key] = self._inside(old, new, name, is_outside)
            elif (is_outside or _is_closed(old)) and not holdings.could_be_learned(old, new):
                then[key] = new
            else:
                self.names.append(name)
                then[key] = self._rebuilt(old, new, name)
        return {key: value for key, value in then.items() if value is not ABSENT}

    def _is_in_place(self, old: Any, new: Any) -> bool:
        """Whether the value is as recorded, leaving aside what it holds."""
        if isinstance(old, tuple):
            return old[0] == _kind(new, self._registered)
        if isinstance(old, ARRAYS) and isinstance(new, ARRAYS):
            return old.shape == new.shape and fingerprint(old) == fingerprint(new)
        return type(old) is type(new) and (old == new or (old != old and new != new))

    def _inside(self, old: Any, new: Any, name: str, is_outside: bool) -> Any:
        """The value, with edits noted for what it holds."""
        if not isinstance(old, tuple) or old[1] is None:
            return new
        if (key := (id(old), id(new))) in self._done:
            return self._done[key]
        self._done[key], now = new, holdings.members(new) or {}
        then = self._members(old[1], now, name, is_outside or holdings.is_code(new))
        if holdings.differing(now, then):
            if isinstance(new, types.MethodType | functools.partial):
                raise Changed(name)
            if isinstance(new, tuple):
                self._done[key] = getattr(new, "_make", type(new))(then.values())
            else:
                self._edits.append((new, then))
        return self._done[key]

    def _rebuilt(self, old: Any, new: Any, name: str) -> Any:
        if isinstance(old, Tensor):  # It follows any move or cast of the one in its place.
            is_alike = (
                isinstance(new, Tensor) and new.is_floating_point() == old.is_floating_point()
            )
            copy = old.to(new if is_alike else self._device, copy=True)
            return nn.Parameter(copy, False) if isinstance(new, nn.Parameter) else copy
        if not isinstance(old, tuple):
            return _copy(old) if isinstance(old, np.ndarray) else old
        kind, held, edits = _REBUILT.get(old[0]), old[1], len(self._edits)
        if len(old) > 2 and old[2]:  # a function, such as a hook that has been removed
            function = self._inside(old, old[2][0], name, is_outside=True)
            if len(self._edits) == edits:
                return function
        if kind is None or held is None:
            raise Changed(name)
        rebuilt = {key: self._rebuilt(value, ABSENT, name) for key, value in held.items()}
        return kind(rebuilt.values() if kind in (list, tuple) else rebuilt)


class _NotSaved(list[Any]):
    """A copy of the module shares it, and a pickle gets an empty list."""

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ()


def _while_running(value: Any) -> list[_NotSaved]:
    return [_NotSaved([value])] if isinstance(value, types.FunctionType) else []


def _is_closed(record: Any) -> bool:
    return isinstance(record, tuple) and record[0] == _CLOSED


def _plain(module: nn.Module) -> Members:
    return {k: v for k, v in (holdings.members(module) or {}).items() if k not in _LEFT_OUT}


def _kind(value: Any, registered: set[int]) -> str:
    """Its type, and as much more as tells it apart without looking at its members."""
    name = type(value).__qualname__
    if id(value) in registered:
        return "a registered tensor" if isinstance(value, Tensor) else f"a registered {name}"
    if isinstance(value, types.FunctionType):
        code = value.__code__
        constants = [x for x in code.co_consts if isinstance(x, int | float)]
        return fingerprint([code.co_code, code.co_names, constants]).hex()
    if isinstance(value, type | types.BuiltinFunctionType):
        return value.__qualname__
    if hasattr(type(value), "__array__") and not isinstance(value, ARRAYS):  # such as a DataFrame
        return fingerprint(value).hex()
    return name if holdings.members(value) is not None or isinstance(value, ARRAYS) else _CLOSED


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else np.array(value)
