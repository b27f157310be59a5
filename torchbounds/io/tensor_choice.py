"""Which of a checkpoint's tensors are the weights."""

import dataclasses
import re
from collections.abc import Callable, Sequence

from torchbounds.io.names import counted, listed, natural_order, select
from torchbounds.io.rows import Rows, Shards, flattened

_SCALES = re.compile(
    r"(.*_)?(scales?(_inv|_2)?|zero_?points?|q?zeros|absmax|quant_map|scb|biases|g_idx)",
    re.IGNORECASE,
)
_PACKED = re.compile(r"q?weights?(_packed)?|.*_blocks", re.IGNORECASE)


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
                f"pattern such as --key '*.weight'. They are {shown}{', …' * (len(chosen) > 12)}"
            )
    if name := next(filter(quantised.__contains__, chosen), None):
        raise ValueError(
            f"{where} [{name}] is quantised, as {entries[name].dtype}, so it holds codes and not "
            "the weights; dequantise the model, and save floats of 16, 32 or 64 bits"
        )
    parts = [entries[name].open() for name in chosen]
    parts = [flattened(part) if flatten else part for part in parts]
    rows = parts[0] if len(parts) == 1 else Shards(f"{where} [{chosen[0]}, …]", parts)
    if others := sorted(entries.keys() - chosen, key=natural_order):
        rows.notes.append(f"{where}: skipped {counted(len(others), 'other')}: {listed(others, 4)}")
    return rows


def _quantisation(entries: dict[str, Entry]) -> tuple[set[str], set[str]]:
    """The tensors of codes, and those of the scales and offsets that decode them."""
    owners: dict[str, list[str]] = {}
    for name in entries:
        owner, _, last = name.rpartition(".")
        if _SCALES.fullmatch(last):
            owners.setdefault(owner, []).append(name)
    codes, scales = set(), set()
    for name, entry in entries.items():
        if entry.floating or len(entry.shape) < 2 or "bool" in entry.dtype.lower():
            continue
        owner, _, last = name.rpartition(".")
        layer = re.sub(r"(^|\.)_packed_params.*", "", name)
        own = [x for home in {name, owner, layer} for x in owners.get(home, ())]
        narrow = re.search(r"^f[468](_|$)|float[48]_|qu?int", entry.dtype, re.IGNORECASE)
        if name not in own and (own or narrow or (owner and _PACKED.fullmatch(last))):
            codes.add(name)
            scales.update(own)
    return codes, scales
