"""Lining the checkpoints' tensors up with the base's, by their names, shapes and a few values."""

import collections
import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchbounds.io.arrays import Packed
from torchbounds.io.lora import Product
from torchbounds.io.names import counted, listed, natural_order, select
from torchbounds.io.rows import InMemory, Rows
from torchbounds.io.state_dicts import Saved
from torchbounds.nn import prefixes
from torchbounds.priors.network import sampled

MAX_WEIGHTS = 2**36
MAX_GRAM_ENTRIES = 2**26  # tensors × checkpoints², each of 8 bytes
NARROW = torch.bfloat16, torch.float16, torch.float32
_SAMPLE = 512  # values of each tensor
_UNMOVED = 0.9  # of a sample
_LEAST_OF_THE_BASE = 0.25  # A fine-tune keeps about 1 of the base's matrices, and a stranger 0.
_SURE = 5.0  # standard errors
_MOST_RENAMED = 2  # A head may go by another name.


class Version(NamedTuple):
    """A checkpoint's tensor, or for an adapter its move.

    Attributes:
        sample: The values in its middle.
        rounding: If it is mostly the base's tensor rounded to a narrower type, that type.
    """

    rows: Rows
    sample: Tensor
    rounding: torch.dtype | None


@dataclasses.dataclass(frozen=True)
class Layer:
    """One of the base's tensors, and each checkpoint's version of it. None means no change."""

    name: str
    base: Rows
    versions: Sequence[Version | None]

    @property
    def size(self) -> int:
        return math.prod(self.base.shape)

    @property
    def sources(self) -> list[Rows | None]:
        """What to read for each checkpoint, and then for the base."""
        return [*(version.rows if version else None for version in self.versions), self.base]


@dataclasses.dataclass(frozen=True)
class Matched:
    """`skipped` says, of each checkpoint that is not used, its name and why."""

    checkpoints: list[str]
    layers: list[Layer]
    skipped: list[tuple[str, str]]
    warnings: list[str]


class _Aligned(NamedTuple):
    """A checkpoint under the base's names. `extra` has the tensors that the base lacks."""

    saved: Saved
    versions: dict[str, Version]
    reshaped: set[str]
    buffers: set[str]
    extra: dict[str, Rows]


def match(base: Saved, checkpoints: list[Saved], key: Sequence[str] | None) -> Matched:
    if base.adapter_of is not None:
        raise ValueError(f"{base.name} is an adapter; the base is the model that it adapts")
    if not base.tensors:
        raise ValueError(f"{base.name} holds no tensor of floats")
    ties = _ties(base)
    chosen = _chosen(base, ties, key)
    _require_within_limits(base, checkpoints, chosen)
    usable, skipped = _usable(base, checkpoints, ties)
    chosen = [name for name in chosen if not any(name in x.buffers for x in usable)]
    extra = {name: tensor for x in usable for name, tensor in x.extra.items()}
    layers, warnings = _layers(base, usable, chosen, extra)
    if extra and not key:
        warnings.append(f"the prior leaves out {listed(list(extra))}, which the base does not have")
    return Matched([x.saved.name for x in usable], layers, skipped, warnings)


def _chosen(base: Saved, ties: dict[str, list[str]], key: Sequence[str] | None) -> list[str]:
    # Formats order their tensors differently, and the prior must not depend on that.
    names = sorted(base.tensors.keys() - base.buffers, key=lambda name: (natural_order(name), name))
    if not key:
        return names
    patterns = [f"{x}.*" if any(name.startswith(f"{x}.") for name in names) else x for x in key]
    wanted = {x for name in select(patterns, names, base.name, "tensor") for x in ties[name]}
    return [name for name in names if name in wanted]


def _require_within_limits(base: Saved, checkpoints: list[Saved], chosen: list[str]) -> None:
    weights = sum(math.prod(base.tensors[name].shape) for name in chosen)
    if weights > MAX_WEIGHTS:
        raise ValueError(f"there are {weights:,} weights; the limit is {MAX_WEIGHTS:,}")
    tensors = min(len(chosen), max((len(x.tensors) for x in checkpoints), default=0))
    if tensors * len(checkpoints) ** 2 > MAX_GRAM_ENTRIES:
        raise ValueError(
            f"there are {tensors:,} tensors and {len(checkpoints):,} checkpoints, and tensors × "
            f"checkpoints² may be at most {MAX_GRAM_ENTRIES:,}; give fewer, or choose with --key"
        )


def sample_of(tensor: Rows, count: int) -> Tensor:
    where = sampled(math.prod(tensor.shape), count)
    values = torch.empty(len(where), dtype=torch.promote_types(tensor.dtype, torch.float32))
    tensor.read_values(where.start, values)
    return values


def _usable(
    base: Saved, checkpoints: list[Saved], ties: dict[str, list[str]]
) -> tuple[list[_Aligned], list[tuple[str, str]]]:
    """The checkpoints that came from this base, and the others with their reasons."""
    usable, skipped, strangers = [], [], []
    samples = {name: sample_of(tensor, _SAMPLE) for name, tensor in base.tensors.items()}
    usual = collections.Counter(filter(None, map(_base_named_by, checkpoints))).most_common(1)
    for saved in checkpoints:
        try:
            own = _aligned(base, saved, ties, samples)
        except prefixes.Ambiguous as error:
            skipped.append((saved.name, f"has {error}"))
            continue
        if not (own.versions or own.reshaped):
            skipped.append((saved.name, "has none of the base's tensors"))
        elif len(own.reshaped) > len(own.versions):
            skipped.append((saved.name, "has another architecture: most of its shapes differ"))
        elif _base_named_by(saved) and _base_named_by(saved) != usual[0][0]:
            skipped.append((saved.name, f"adapts another base, {saved.adapter_of!r}"))
        elif _keeps_nothing_of(base, samples, own):
            skipped.append((saved.name, "came from another base: it keeps nothing of this one"))
            strangers.append(saved.name)
        else:
            usable.append(own)
    if len(strangers) > len(usable):
        raise ValueError(
            f"{listed(strangers, 4)} came from another base: their matrices keep nothing of this "
            "one's. Give the network that they were fine-tuned from"
        )
    require_two(len(usable), skipped)
    return usable, skipped


def _aligned(
    base: Saved, saved: Saved, ties: dict[str, list[str]], samples: dict[str, Tensor]
) -> _Aligned:
    names = prefixes.matched(base.tensors, saved.tensors)
    # Safetensors files keep only one name of a tied tensor.
    names = {twin: other for name, other in names.items() for twin in ties[name]} | names
    versions, reshaped = {}, set()
    for name, other in names.items():
        rows = saved.tensors[other]
        rows = rows.laid_out_as(base.tensors, name) if isinstance(rows, Product) else rows
        if rows.shape == base.tensors[name].shape:
            sample = sample_of(rows, _SAMPLE)
            versions[name] = Version(rows, sample, _rounding(sample, samples[name]))
        else:
            reshaped.add(name)
    known = {_place(saved.tensors[other]) for other in names.values()}
    extra = {
        name: tensor
        for name, tensor in saved.tensors.items()
        if _place(tensor) not in known and name not in saved.buffers
    }
    buffers = {name for name, other in names.items() if other in saved.buffers}
    return _Aligned(saved, versions, reshaped, buffers, extra)


def _rounding(sample: Tensor, of_the_base: Tensor) -> torch.dtype | None:
    """The values tell, and not the stored type, since a rounded file may have been widened."""
    most, best = max(_UNMOVED * len(sample), int((sample == of_the_base).sum())), None
    for dtype in NARROW:
        if (equal := int((sample == of_the_base.to(dtype)).sum())) > most:
            most, best = equal, dtype
    return best


def _keeps_nothing_of(base: Saved, samples: dict[str, Tensor], own: _Aligned) -> bool:
    """Whether its matrices, regressed on the base's, have a slope near 0. `key` has no say."""
    total = lost = variance = 0.0
    for name, tensor in base.tensors.items():
        start, size = samples[name].double(), math.prod(tensor.shape)
        if len(tensor.shape) < 2 or name in own.reshaped or not 0 < start @ start < math.inf:
            continue
        total += size
        version = own.versions.get(name)
        if version and not isinstance(version.rows, Product):
            move = version.sample - start
            lost -= size * float(move @ start / (start @ start))
            variance += size**2 * float(move.square().mean() / (start @ start))
    return lost > (1 - _LEAST_OF_THE_BASE) * total and lost > _SURE * math.sqrt(variance)


def _layers(
    base: Saved, usable: list[_Aligned], chosen: list[str], extra: dict[str, Rows]
) -> tuple[list[Layer], list[str]]:
    layers, reshaped, unsaved = [], [], []
    whole = [x for x in usable if x.saved.adapter_of is None]  # An adapter omits what is unchanged.
    for name in chosen:
        if any(name in x.reshaped for x in usable):
            reshaped.append(name)
            continue
        lacking = [x.saved.name for x in whole if name not in x.versions]
        if 0 < len(lacking) < len(whole):
            raise ValueError(
                f"{name!r} is missing from {listed(lacking)}, though other checkpoints have it; "
                "leave those out, or choose the layers with --key"
            )
        unsaved += [name] if lacking else []
        layers.append(Layer(name, base.tensors[name], [x.versions.get(name) for x in usable]))
    shapes = {tensor.shape for tensor in extra.values()}
    if sum(base.tensors[name].shape in shapes for name in unsaved) > _MOST_RENAMED:
        raise ValueError(
            f"the checkpoints lack {listed(unsaved, 2)}, and have {listed(list(extra), 2)} "
            "instead. If a library renames tensors as it saves them, give the base and the "
            "checkpoints in one form: all as saved files, or all as loaded modules"
        )
    warnings = []
    if reshaped:
        culprits = [x.saved.name for x in usable if x.reshaped.intersection(reshaped)]
        warnings.append(
            f"the prior leaves out {listed(reshaped)}, whose shape is not the base's in "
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
