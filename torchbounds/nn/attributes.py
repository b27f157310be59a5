"""A module's plain attributes as they were when it was wrapped.

A tensor in a list or a threshold in a float can learn from the certified rows, and no KL pays for
that. But a cache or a counter changes too, and does no harm. So a certificate is always computed
with the attributes put back, and holds for today's module only if that gives the same scores.

A record is made of built-in types and tensors, so a pickled module loads without this package. It
is a scalar, a copy of a tensor or an array, or a pair: a kind, and a record of each member or None.
"""

import collections
import enum
import types
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchbounds.nn import holdings
from torchbounds.nn.fingerprints import fingerprint
from torchbounds.nn.holdings import ABSENT, ARRAYS, SCALARS, Members

_REGISTERED = "a registered tensor"
# Tensors that are registered have fingerprints, and torch's other bookkeeping changes no score.
_LEFT_OUT = set(vars(nn.Module())) - {"_modules", "_forward_hooks", "_forward_pre_hooks"}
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
    registered = _registered(module)
    seen: dict[int, Any] = {id(part): part for part in module.modules()}

    def recorded(value: Any) -> Any:
        if id(value) in registered:
            return _REGISTERED, None
        if isinstance(value, SCALARS) and not isinstance(value, enum.Enum):
            return value
        if isinstance(value, ARRAYS):
            return _copy(value)
        held = None if id(value) in seen else holdings.members(value)
        if not isinstance(value, tuple):  # equal tuples may or may not be one object
            seen[id(value)] = value
        return _kind(value), None if held is None else {k: recorded(v) for k, v in held.items()}

    return {
        name: {key: recorded(value) for key, value in _plain(part).items()}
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
        self._registered, self._device = _registered(module), next(module.parameters()).device
        parts = dict(module.named_modules())
        if added_or_removed := parts.keys() ^ records.keys():
            raise Changed(*sorted(added_or_removed))
        for name, part in parts.items():
            now = _plain(part)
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
            name, old, new = (
                holdings.joined(path, key),
                records.get(key, ABSENT),
                now.get(key, ABSENT),
            )
            if self._is_in_place(old, new):
                then[key] = self._inside(old, new, name, is_outside)
            elif is_outside and not holdings.could_be_learned(old, new):
                then[key] = new
            else:
                self.names.append(name)
                then[key] = self._rebuilt(old, new, name)
        return {key: value for key, value in then.items() if value is not ABSENT}

    def _is_in_place(self, old: Any, new: Any) -> bool:
        """Whether the value is as recorded, leaving aside what it holds."""
        if isinstance(old, tuple):
            return old[0] == (_REGISTERED if id(new) in self._registered else _kind(new))
        if isinstance(old, ARRAYS) and isinstance(new, ARRAYS):
            return old.shape == new.shape and fingerprint(old) == fingerprint(new)
        return type(old) is type(new) and (old == new or (old != old and new != new))

    def _inside(self, old: Any, new: Any, name: str, is_outside: bool) -> Any:
        """The value, with edits noted for what it holds."""
        if not isinstance(old, tuple) or old[1] is None:
            return new
        now = holdings.members(new) or {}
        then = self._members(old[1], now, name, is_outside or holdings.is_code(new))
        if not holdings.differing(now, then):
            return new
        if isinstance(new, tuple):
            return getattr(new, "_make", type(new))(then.values())
        if isinstance(new, types.MethodType):
            raise Changed(name)
        self._edits.append((new, then))
        return new

    def _rebuilt(self, old: Any, new: Any, name: str) -> Any:
        if isinstance(old, Tensor):  # It follows any move or cast of the one in its place.
            is_alike = (
                isinstance(new, Tensor) and new.is_floating_point() == old.is_floating_point()
            )
            copy = old.to(new if is_alike else self._device, copy=True)
            return nn.Parameter(copy, False) if isinstance(new, nn.Parameter) else copy
        if not isinstance(old, tuple):
            return _copy(old) if isinstance(old, np.ndarray) else old
        kind, held = _REBUILT.get(old[0]), old[1]
        if kind is None or held is None:
            raise Changed(name)
        rebuilt = {key: self._rebuilt(value, ABSENT, name) for key, value in held.items()}
        return kind(rebuilt.values() if kind in (list, tuple) else rebuilt)


def _plain(module: nn.Module) -> Members:
    return {k: v for k, v in (holdings.members(module) or {}).items() if k not in _LEFT_OUT}


def _registered(module: nn.Module) -> set[int]:
    return {id(tensor) for tensor in (*module.parameters(), *module.buffers())}


def _kind(value: Any) -> str:
    if isinstance(value, enum.Enum):
        return repr(value)
    is_named = holdings.is_code(value) or isinstance(value, types.BuiltinFunctionType)
    return value.__qualname__ if is_named else type(value).__qualname__


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else np.array(value)
