"""Which of a checkpoint's tensors are the weights."""

import dataclasses
import math
import re
from collections.abc import Callable, Sequence

import torch

from torchbounds.io.names import counted, listed, natural_order, select
from torchbounds.io.rows import Rows, Shards, flattened

_SCALES = re.compile(
    r"(.*_)?(scales?(_inv|_2)?|zero_?points?|q?zeros|absmax|quant_map|scb|biases|g_idx)",
    re.IGNORECASE,
)
_PACKED = re.compile(r"q?weights?(_packed)?|w_q|.*_blocks", re.IGNORECASE)
# These names mean codes even among floats, since sharded training stores their bytes as such.
_ONLY_CODES = re.compile(r"qweights?|weights?_packed|w_q", re.IGNORECASE)
_DECODER = re.compile(r"(.+)\.(?:absmax|quant_map|quant_state(?:\..*)?)")
_SAMPLE = 2**16  # values


@dataclasses.dataclass(frozen=True)
class Entry:
    """A tensor that is opened, and so checked, only if it is chosen."""

    shape: tuple[int, ...]
    dtype: str  # as its format spells it
    floating: bool  # in 16 bits or more
    open: Callable[[], Rows]


def choose(where: str, entries: dict[str, Entry], key: Sequence[str] | None, flatten: bool) -> Rows:
    """The tensors that `key` names, as rows; with no key, the only weights."""
    quantised, scales = _quantisation(entries)
    names = sorted((name for name, entry in entries.items() if entry.shape), key=natural_order)
    names = [name for name in names if name not in scales or name in (key or ())]
    if not names:
        raise ValueError(f"{where} holds no tensor of weights")
    if key:
        chosen = select(key, names, where, "tensor")
    else:
        chosen = [name for name in names if entries[name].floating or name in quantised] or names
        is_list = all(name.isdecimal() for name in chosen)
        if len(chosen) > 1 and not is_list:
            shown = ", ".join(f"{name!r} {entries[name].shape}" for name in chosen[:12])
            raise ValueError(
                f"{where} holds {len(chosen):,} tensors; choose with --key NAME, or several with a "
                "pattern such as --key '*.weight'; or to tune for whole networks, give --base. "
                f"They are {shown}{', …' * (len(chosen) > 12)}"
            )
    if name := next(filter(quantised.__contains__, chosen), None):
        raise _quantised(where, name, entries[name])
    parts, owners = [entries[name].open() for name in chosen], _scales_by_owner(entries)
    for name, part in zip(chosen, parts, strict=True):
        if len(part.shape) > 1 and _scales_of(name, owners) and _starts_with_whole_numbers(part):
            raise _quantised(where, name, entries[name])
    parts = [flattened(part) if flatten else part for part in parts]
    rows = parts[0] if len(parts) == 1 else Shards(f"{where} [{chosen[0]}, …]", parts)
    if others := sorted(entries.keys() - chosen, key=natural_order):
        rows.notes.append(f"{where}: skipped {counted(len(others), 'other')}: {listed(others, 4)}")
    return rows


def refuse_quantised(where: str, entries: dict[str, Entry]) -> None:
    """For a caller that takes all the tensors."""
    if codes := _quantisation(entries)[0]:
        raise _quantised(where, min(codes), entries[min(codes)])


def _quantised(where: str, name: str, entry: Entry) -> ValueError:
    return ValueError(
        f"{where} [{name}] is quantised, as {entry.dtype}, so it holds codes and not the weights; "
        "dequantise the model, and save floats of 16, 32 or 64 bits"
    )


def _scales_by_owner(entries: dict[str, Entry]) -> dict[str, list[str]]:
    owners: dict[str, list[str]] = {}
    for name in entries:
        owner, _, last = name.rpartition(".")
        if _SCALES.fullmatch(last):
            owners.setdefault(owner, []).append(name)
    return owners


def _scales_of(name: str, owners: dict[str, list[str]]) -> list[str]:
    """The scales and offsets of a tensor's layer. They have none of their own."""
    homes = {name, name.rpartition(".")[0], re.sub(r"(^|\.)_packed_params.*", "", name)}
    scales = [scale for home in homes for scale in owners.get(home, ())]
    return [] if name in scales else scales


def _quantisation(entries: dict[str, Entry]) -> tuple[set[str], set[str]]:
    """The tensors of codes, and those of the scales and offsets that decode them."""
    owners = _scales_by_owner(entries)
    codes = {match[1] for name in entries if (match := _DECODER.fullmatch(name))} & entries.keys()
    for name, entry in entries.items():
        owner, _, last = name.rpartition(".")
        if len(entry.shape) < 2 or "bool" in entry.dtype.lower() or _SCALES.fullmatch(last):
            continue
        has_scales = bool(_scales_of(name, owners))
        if entry.floating:
            is_code = has_scales and bool(_ONLY_CODES.fullmatch(last))
        else:
            narrow = re.search(r"^f[468](_|$)|float[48]_|qu?int", entry.dtype, re.IGNORECASE)
            is_code = bool(has_scales or narrow or (owner and _PACKED.fullmatch(last)))
        if is_code:
            codes.add(name)
    return codes, {scale for name in codes for scale in _scales_of(name, owners)}


def _starts_with_whole_numbers(rows: Rows) -> bool:
    """Whether the first values look like codes that were cast to floats.

    A layer's zeros, ones or identity do not count.
    """
    count = min(rows.shape[0], max(1, _SAMPLE // max(1, math.prod(rows.shape[1:]))))
    head = torch.empty(count, *rows.shape[1:], dtype=rows.dtype, device="cpu")
    rows.read(0, head)
    rows.release()
    return bool((head == head.round()).all()) and len(head.unique()) > 2
