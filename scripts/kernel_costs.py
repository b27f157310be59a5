"""What the CUDA route's kernels would cost, read from their machine code. It needs no GPU.

    python scripts/kernel_costs.py [--arch 90] [--kernels] [WORD ...]

Each workload whose name holds every WORD is called on untouched host memory, and its launches are
compiled as Triton would for a card. The tile, registers, spills and occupancy are the dearest
kernel's. Instructions are for each weight, over all kernels and threads. The last columns are
ESTIMATES: the share of the memory's bandwidth that the tightest limit allows, and that limit's
name. They leave out torch's own operations, and take every table to be in the nearest cache.
"""

import argparse
import math
import sys
from pathlib import Path
from typing import NamedTuple

import torch
import triton

sys.path.insert(0, str(Path(__file__).parents[1]))

from scripts.gpu.machine_code import Counts, count
from scripts.gpu.pretend_card import Launch, compiling_launches
from scripts.gpu.workloads import Workload, workloads


class Card(NamedTuple):
    processors: int
    clock: float
    bandwidth: float
    threads: int  # on a processor
    lanes: dict[str, int]  # for each pipe, in a processor's cycle


_LANES = {"all": 128, "int": 64, "sfu": 16, "shfl": 32, "load": 32, "local": 32, "atomic": 1}
_LAUNCH, _ROUND_TRIP = 2e-6, 6e-7  # seconds
_SHOWN = "all", "fp32", "int", "fp64", "cvt64", "sfu", "shfl", "bar", "load", "atomic"
CARDS = {
    "H100": Card(132, 1.75e9, 3.0e12, 2048, _LANES | {"fp64": 64, "cvt64": 16}),
    "4090": Card(128, 2.52e9, 1.0e12, 1536, _LANES | {"fp64": 2, "cvt64": 2}),
}


def launches_of(workload: Workload, arch: int = 90) -> list[Launch]:
    with compiling_launches(arch, CARDS["H100"].processors) as launches:
        workload.call(*(torch.empty(workload.shape) for _ in range(1 + workload.is_layer)))
    return launches


def counted(launches: list[Launch], workload: Workload) -> list[Counts]:
    """A kernel that is launched once for each pass counts once, with all of its passes."""
    return [count(x, workload.steps) for x in launches if x.given.get("known", 0) == 0]


def resident(kernel: Counts, card: Card) -> int:
    """How many programs a processor holds at once."""
    return min(2**16 // (-(-kernel.registers // 8) * 8), card.threads) // kernel.threads


def seconds_by_limit(kernel: Counts, card: Card) -> dict[str, float]:
    cycles = {pipe: kernel.each[pipe] / lanes for pipe, lanes in card.lanes.items()}
    converts_on = "fp64" if card.lanes["cvt64"] == card.lanes["fp64"] else "sfu"
    cycles[converts_on] += cycles.pop("cvt64")
    cycles["issue"] = cycles.pop("all")
    turns = math.ceil(kernel.programs / card.processors)
    limits = {pipe: n * kernel.threads * turns / card.clock for pipe, n in cycles.items()}
    alone = kernel.waits * _ROUND_TRIP + 2 * kernel.each["all"] / card.clock
    limits["latency"] = alone * math.ceil(turns / resident(kernel, card))
    return limits | {"memory": kernel.bytes / card.bandwidth}


def estimate(kernels: list[Counts], launches: int, least: int, card: Card) -> tuple[float, str]:
    """The share of the bandwidth, for work that must move `least` bytes, and what limits it."""
    limits = [max((t, pipe) for pipe, t in seconds_by_limit(k, card).items()) for k in kernels]
    seconds = sum(t for t, _ in limits) + launches * _LAUNCH
    return least / card.bandwidth / seconds, max(limits)[1]


def _short(n: float) -> str:
    return f"{n:.0f}" if n >= 10 else f"{n:.2g}" if n >= 0.005 else "0"


def _row(name: str, kernels: list[Counts], launches: int, workload: Workload) -> str:
    top, h100 = max(kernels, key=lambda k: k.each["all"] * k.threads * k.programs), CARDS["H100"]
    totals = (sum(k.each[pipe] * k.threads * k.programs for k in kernels) for pipe in _SHOWN)
    estimates = (estimate(kernels, launches, workload.least_bytes, x) for x in CARDS.values())
    cells = [name, launches, "×".join(map(str, top.tile)), top.registers]
    cells += [
        max(k.spilled for k in kernels),
        f"{resident(top, h100) * top.threads / h100.threads:.0%}",
    ]
    cells += [top.load_bits, *(_short(total / math.prod(workload.shape)) for total in totals)]
    cells += [f"{_short(100 * share)}% {limit}" for share, limit in estimates]
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("words", nargs="*")
    parser.add_argument("--arch", type=int, default=90)
    parser.add_argument("--kernels", action="store_true", help="add a line for each kernel")
    asked = parser.parse_args()
    head = ["work", "launches", "tile", "registers", "spilled", "occupancy", "load bits", *_SHOWN]
    head += [f"{name} (estimate)" for name in CARDS]
    print(f"Triton {triton.__version__}, sm_{asked.arch}\n")
    print("|", " | ".join(head), "|\n" + "|---" * len(head) + "|")
    for workload in workloads():
        if all(word in workload.title for word in asked.words):
            launches = launches_of(workload, asked.arch)
            kernels = counted(launches, workload)
            print(_row(workload.title, kernels, len(launches), workload), flush=True)
            for kernel in kernels if asked.kernels else ():
                print(_row(f"  {kernel.programs} programs", [kernel], 1, workload), flush=True)


if __name__ == "__main__":
    main()
