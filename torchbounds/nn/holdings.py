"""Everything that a module holds or can reach, and putting it back as it was.

A module's *own* state is its attributes, and the containers and objects in them. Through its class
and its hooks it also reaches *outside* state: class attributes, closures and globals. Other code
uses that too, so there only what could be a weight counts: tensors, arrays and floats.
"""

import contextlib
import dis
import enum
import functools
import operator
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

MARK = "_torchbounds_when_first_wrapped"
"""The attribute in which a wrapped module remembers its commitment. It is never looked into."""

SCALARS = (type(None), bool, int, float, complex, str, bytes, range, slice, frozenset, np.generic)
ARRAYS = (Tensor, np.ndarray)
ABSENT = object()
Members = dict[Any, Any]

_CODE = (types.FunctionType, type)
_OPEN_STANDARD_MODULES = ("types", "argparse", "collections")


def members(owner: Any) -> Members | None:
    """What `owner` holds, by key, index or name. None if it is not looked into."""
    match owner:
        case dict():  # past any subclass's lazy lookup
            return dict((OrderedDict if isinstance(owner, OrderedDict) else dict).items(owner))
        case list() | tuple() | deque():
            return dict(enumerate(owner))
        case set():
            return dict.fromkeys(owner)
        case nn.Module():
            own = {name: value for name, value in vars(owner).items() if name != MARK}
            return own | {"__class__": type(owner)}
        case types.FunctionType():
            return _variables(owner)
        case types.MethodType():
            return {"__self__": owner.__self__, "__func__": owner.__func__}
        case functools.partial():
            return {"func": owner.func, "args": owner.args, "keywords": owner.keywords}
        case type():
            if _package(owner) in ("torch", "torchbounds") or _is_standard(owner):
                return None
            own = {name: x for name, x in vars(owner).items() if not name.startswith("__")}
            return own | {"__bases__": owner.__bases__}
    kind = type(owner)
    # The standard library's objects are loggers, locks, files and the like.
    is_open = not _is_standard(kind) or kind.__module__ in _OPEN_STANDARD_MODULES
    if not is_open or hasattr(kind, "__array__") or isinstance(owner, enum.Enum):
        return None
    slots = {name: getattr(owner, name) for name in _slots(kind) if hasattr(owner, name)}
    return vars(owner) | slots if kind.__dictoffset__ else slots or None


def put(owner: Any, wanted: Members) -> None:
    """Make `owner` hold `wanted`, in place."""
    if isinstance(owner, dict | set):
        owner.clear()
        owner.update(wanted)
    elif isinstance(owner, list | deque):
        owner.clear()
        owner.extend(wanted.values())
    else:
        held = members(owner) or {}
        for name in differing(held, wanted):
            _assign(owner, name, wanted.get(name, ABSENT))


def differing(first: Members, second: Members) -> list[Any]:
    """The keys at which two sets of members do not hold the very same object."""
    return [k for k in first | second if first.get(k, ABSENT) is not second.get(k, ABSENT)]


def is_code(value: Any) -> bool:
    """Whether this leads to outside state."""
    return isinstance(value, _CODE)


def could_be_learned(before: Any, after: Any) -> bool:
    """Whether a change of outside state is one of weights, and not of a counter or a log."""
    has_float = isinstance(before, float | np.floating) or isinstance(after, float | np.floating)
    if has_float and before is not ABSENT and after is not ABSENT:
        return True
    return any(isinstance(value, ARRAYS) for _, value, _ in reachable([before, after]))


def reachable(root: Any, without: Iterable[Any] = ()) -> Iterator[tuple[str, Any, bool]]:
    """Each object once, as its path, itself, and whether it is outside state."""
    seen = {id(value): value for value in without}
    waiting = deque([("", root, False)])
    while waiting:
        path, value, is_outside = waiting.popleft()
        if isinstance(value, SCALARS) or id(value) in seen:
            continue
        seen[id(value)], is_outside = value, is_outside or is_code(value)
        yield path, value, is_outside
        # Outside state waits, so that what is reached both ways counts as the module's own.
        for key, member in (members(value) or {}).items():
            entry = joined(path, key), member, is_outside
            (waiting.append if is_outside or is_code(member) else waiting.appendleft)(entry)


def joined(path: str, key: Any) -> str:
    """The name that a user would give to a member."""
    if isinstance(key, str) and key in ("_modules", "_parameters", "_buffers", "__class__"):
        return path
    name = key if isinstance(key, str | int) else type(key).__name__
    return f"{path}.{name}" if path else str(name)


class Contents:
    """Which object each attribute and container holds now, and the values of plain tensors."""

    def __init__(self, module: nn.Module, without: Iterable[nn.Module] = ()) -> None:
        found = list(reachable(module, without))
        self._saved = [
            (owner, held, is_outside)
            for _, owner, is_outside in found
            if (held := members(owner)) is not None and not isinstance(owner, tuple)
        ]
        known = registered(module)
        plain = [(path, x) for path, x, _ in found if isinstance(x, Tensor) and id(x) not in known]
        self._plain = [x for _, x in plain if not x.is_inference()]
        self._values, self._versions = Values(plain), [x._version for x in self._plain]

    def restore(self) -> bool:
        """Put them all back, and say whether any had changed."""
        versions = [x._version for x in self._plain]
        has_changed = versions != self._versions and bool(self._values.restore())
        self._versions = versions
        for owner, then, is_outside in self._saved:
            if not then and isinstance(owner, dict) and not owner:  # most are empty sets of hooks
                continue
            now = members(owner) or {}
            if now.keys() == then.keys() and all(map(operator.is_, now.values(), then.values())):
                continue
            wanted = _with_only_weights_changed(now, then) if is_outside else then
            if not is_outside or differing(now, wanted):
                put(owner, wanted)
                has_changed = True
        return has_changed


def registered(module: nn.Module) -> set[int]:
    """The `id` of each submodule, parameter and buffer."""
    return {id(part) for part in (*module.modules(), *module.parameters(), *module.buffers())}


def _with_only_weights_changed(now: Members, then: Members) -> Members:
    wanted = dict(now)
    for key in differing(now, then):
        if could_be_learned(then.get(key, ABSENT), now.get(key, ABSENT)):
            wanted[key] = then.get(key, ABSENT)
    return {key: value for key, value in wanted.items() if value is not ABSENT}


class Values:
    """The numbers that some tensors and arrays hold now, copied to the host."""

    def __init__(self, named: Iterable[tuple[str, Any]]) -> None:
        self._arrays, self._tensors = [], []
        for name, value in named:
            if isinstance(value, np.ndarray) and value.flags.writeable:
                self._arrays.append((name, value, value.copy()))
            elif isinstance(value, Tensor) and _is_dense(value):
                saved = value.detach().to("cpu", copy=True)
                self._tensors.append((name, value, value.data, saved))

    def restore(self) -> list[str]:
        """Put them all back, and name those that had changed."""
        changed = []
        for name, array, saved_array in self._arrays:
            if array.tobytes() != saved_array.tobytes():
                changed.append(name)
                array[...] = saved_array
        for name, tensor, data, saved in self._tensors:
            if not (tensor.is_set_to(data) and _equal(data.cpu(), saved)):
                changed.append(name)
                tensor.data = data if _equal(data.cpu(), saved) else data.copy_(saved)
        return changed


def _equal(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first, second) or torch.allclose(first, second, 0, 0, equal_nan=True)


def _is_dense(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_plain and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)


def _slots(kind: type) -> list[str]:
    classes = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return [k for held in classes for k, v in held.items() if type(v) is types.MemberDescriptorType]


def _package(code: Any) -> str:
    return str(code.__module__).partition(".")[0]


def _is_standard(code: Any) -> bool:
    return _package(code) in sys.stdlib_module_names


def _variables(function: types.FunctionType) -> Members:
    """Its closure, its defaults and the globals that it names, but no code from other files."""
    variables = {}
    if _package(function) != "torch" and not _is_standard(function):
        for name in _global_names(function.__code__):
            value = function.__globals__.get(name, ABSENT)
            is_imported = is_code(value) and value.__module__ != function.__module__
            if value is not ABSENT and not is_imported:
                variables[name] = value
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            variables[name] = cell.cell_contents
    if function.__defaults__:
        variables["__defaults__"] = function.__defaults__
    return variables


@functools.lru_cache(maxsize=4096)
def _global_names(code: types.CodeType) -> tuple[str, ...]:
    names = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names += _global_names(constant)
    return tuple(dict.fromkeys(names))


def _assign(owner: Any, name: str, value: Any) -> None:
    """Set or delete one variable, past any `__setattr__`."""
    if isinstance(owner, types.FunctionType) and name in owner.__code__.co_freevars:
        cell = (owner.__closure__ or ())[owner.__code__.co_freevars.index(name)]
        owner, name = cell, "cell_contents"
    is_special = name in ("__class__", "__defaults__", *_slots(type(owner)))
    if is_special or isinstance(owner, type | types.CellType):
        base: Any = type if isinstance(owner, type) else object
        base.__delattr__(owner, name) if value is ABSENT else base.__setattr__(owner, name, value)
        return
    variables = owner.__globals__ if isinstance(owner, types.FunctionType) else vars(owner)
    if value is ABSENT:
        del variables[name]
    else:
        variables[name] = value
