"""Lining the checkpoints' tensors up with the base's, by name and shape. No value is read."""

import collections
import dataclasses
import math
from collections.abc import Hashable, Sequence

from torchbounds.io.arrays import Packed
from torchbounds.io.names import counted, listed, natural_order, select
from torchbounds.io.rows import InMemory, Rows
from torchbounds.io.state_dicts import Saved
from torchbounds.nn import prefixes


@dataclasses.dataclass(frozen=True)
class Layer:
    """One of the base's tensors, and what each checkpoint has for it. None means no change."""

    name: str
    base: Rows
    versions: Sequence[Rows | None]

    @property
    def size(self) -> int:
        return math.prod(self.base.shape)


@dataclasses.dataclass(frozen=True)
class Matched:
    """`skipped` says, of each checkpoint that is not used, its name and why."""

    checkpoints: list[str]
    layers: list[Layer]
    skipped: list[tuple[str, str]]
    warnings: list[str]


def match(base: Saved, checkpoints: list[Saved], key: Sequence[str] | None) -> Matched:
    if base.adapter_of is not None:
        raise ValueError(f"{base.name} is an adapter; the base is the model that it adapts")
    if not base.tensors:
        raise ValueError(f"{base.name} holds no tensor of floats")
    usable: list[tuple[Saved, dict[str, Rows]]] = []
    skipped, extra, buffers = [], dict[str, None](), set(base.buffers)
    usual_base = collections.Counter(filter(None, map(_base_named_by, checkpoints))).most_common(1)
    ties = _ties(base)
    for saved in checkpoints:
        names = prefixes.matched(base.tensors, saved.tensors, saved.name)
        own = {name: saved.tensors[other] for name, other in names.items()}
        alike = sum(own[name].shape == base.tensors[name].shape for name in own)
        if not own:
            skipped.append((saved.name, "has none of the base's tensors"))
        elif 2 * alike < len(own):
            skipped.append((saved.name, "has another architecture: most of its shapes differ"))
        elif _base_named_by(saved) and _base_named_by(saved) != usual_base[0][0]:
            skipped.append((saved.name, f"adapts another base, {saved.adapter_of!r}"))
        else:
            # Safetensors files keep only one name of a tied tensor.
            tied = {twin: own[name] for name in own for twin in ties[name]}
            usable.append((saved, tied | own))
            buffers |= {name for name, other in names.items() if other in saved.buffers}
            known = {_place(tensor) for tensor in own.values()}
            others = (name for name, x in saved.tensors.items() if _place(x) not in known)
            extra |= dict.fromkeys(name for name in others if name not in saved.buffers)
    require_two(len(usable), skipped)
    # Formats order their tensors differently, and the prior must not depend on that.
    chosen = sorted(base.tensors.keys() - buffers, key=lambda name: (natural_order(name), name))
    if key:
        wanted = {twin for name in select(key, chosen, base.name, "tensor") for twin in ties[name]}
        chosen, extra = [name for name in chosen if name in wanted], {}
    layers, warnings = _layers(base, usable, chosen)
    if extra:
        warnings.append(f"the prior leaves out {listed(list(extra))}, which the base does not have")
    return Matched([saved.name for saved, _ in usable], layers, skipped, warnings)


def _layers(
    base: Saved, usable: list[tuple[Saved, dict[str, Rows]]], chosen: list[str]
) -> tuple[list[Layer], list[str]]:
    layers, reshaped, unsaved = [], {}, []
    for name in chosen:
        ours = base.tensors[name]
        others = [x.name for x, own in usable if name in own and own[name].shape != ours.shape]
        lacking = [x.name for x, own in usable if name not in own and x.adapter_of is None]
        if others:
            reshaped[name] = others
            continue
        if lacking and any(name in own for x, own in usable if x.adapter_of is None):
            raise ValueError(
                f"{name!r} is missing from {listed(lacking)}, though other checkpoints have it; "
                "leave those out, or choose the layers with --key"
            )
        unsaved += [name] if lacking else []
        layers.append(Layer(name, ours, [own.get(name) for _, own in usable]))
    warnings = []
    if reshaped:
        culprits = list(dict.fromkeys(x for names in reshaped.values() for x in names))
        warnings.append(
            f"the prior leaves out {listed(list(reshaped))}, whose shape is not the base's in "
            f"{listed(culprits, 4)}"
        )
    if unsaved:
        warnings.append(f"no checkpoint has {listed(unsaved)}, so the prior keeps that fixed")
    return layers, warnings


def require_two(count: int, skipped: list[tuple[str, str]]) -> None:
    if count < 2:
        reasons = "".join(f"; {name} {why}" for name, why in skipped[:4])
        raise ValueError(
            f"a prior needs at least 2 checkpoints; got {counted(count, 'usable one')}{reasons}"
        )


def _base_named_by(adapter: Saved) -> str:
    """The last part only, since one base may be called by its hub's name and by a path."""
    name = (adapter.adapter_of or "").replace("\\", "/").partition("/snapshots/")[0]
    return name.rstrip("/").rpartition("/")[2].rpartition("--")[2].casefold()


def _place(tensor: Rows) -> Hashable:
    """Where its values lie, which tied tensors have in common."""
    if isinstance(tensor, Packed):
        return tensor.paths[0], tensor.offset, tensor.shape
    if isinstance(tensor, InMemory):
        return tensor.tensor.data_ptr(), tensor.tensor.stride(), tensor.shape
    return id(tensor)


def _ties(saved: Saved) -> dict[str, list[str]]:
    """All the names of each tensor, under each of them."""
    names = collections.defaultdict(list)
    for name, tensor in saved.tensors.items():
        names[_place(tensor)].append(name)
    return {name: twins for twins in names.values() for name in twins}
