"""Check and time torchbounds on a GPU, the most important first, writing each row as it comes.

It stops starting new work before its time is up, and exits 1 if anything was wrong.
"""

import argparse
import functools
import importlib.metadata
import multiprocessing
import os
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

from scripts.benchmarks.families import families
from scripts.gpu import checks, timings
from scripts.gpu.workloads import workloads
from torchbounds.devices import describe, resolve_device

_MOST_WORKERS = 13
_REHEARSED = {"laplace", "gaussian", "closed gaussian 8388608×256", "layer laplace 4096×4096"}
_REHEARSAL_SHRINK = 4096


def attempt(work: Callable[[], str | list[str]]) -> tuple[bool, list[str]]:
    """Whether it passed, and what it says. A kernel that gave way to its reference has failed."""
    warnings.filterwarnings("error", ".* the slower torch references")
    try:
        cells = work()
    except Exception as error:
        traceback.print_exc()
        return False, [f"**FAILED** {type(error).__name__}: {' '.join(str(error).split())[:200]}"]
    return True, [cells] if isinstance(cells, str) else cells


class Report:
    def __init__(self, path: Path, seconds: float) -> None:
        self.path, self.deadline, self.passed = path, time.monotonic() + seconds, True
        path.write_text("")

    def write(self, line: str) -> None:
        print(line, flush=True)
        with self.path.open("a", encoding="utf-8") as file:
            file.write(line + "\n")

    def seconds_left(self) -> float:
        return max(0.0, self.deadline - time.monotonic())

    def table(self, head: list[str], rows: Iterable[tuple[str, Callable[[], tuple]]]) -> None:
        self.write(f"\n| {' | '.join(head)} |\n{'|---' * len(head)}|")
        for name, result in rows:
            try:
                passed, cells = result() if self.seconds_left() else (True, ["not run: no time"])
            except multiprocessing.TimeoutError:
                passed, cells = False, ["**FAILED** to finish in time"]
            self.passed &= passed
            self.write(f"| {' | '.join([name, *cells])} |")


def _check_families(report: Report, kinds: list[Callable], names: list[str], device: str) -> None:
    """Most of the time goes to compiling, so the families share out the host's processors."""
    workers = max(1, min(_MOST_WORKERS, len(names), (os.cpu_count() or 1) // 2 + 1))
    with multiprocessing.get_context("spawn").Pool(workers, torch.set_num_threads, [1]) as pool:
        for check in kinds:
            jobs = [pool.apply_async(attempt, [functools.partial(check, x, device)]) for x in names]
            waits = [lambda job=job: job.get(report.seconds_left()) for job in jobs]
            report.table(["Family", check.__name__.capitalize()], zip(names, waits, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu rehearses, at a small size")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check.md"))
    parser.add_argument("--seconds", type=float, default=420, help="after which no work starts")
    asked = parser.parse_args()
    try:
        chosen = resolve_device(asked.device)
    except ValueError as error:
        parser.error(str(error))
    device, on_card = str(chosen), chosen.type == "cuda"
    shrink = _REHEARSAL_SHRINK
    if on_card:
        torch.cuda.set_device(chosen)
        shrink = 1 if torch.cuda.mem_get_info()[0] > 20e9 else 4

    def wanted(names: Iterable[str]) -> list[str]:
        return [name for name in names if on_card or name in _REHEARSED]

    def timed(work: Callable[..., list[str]], what: object) -> Callable[[], tuple]:
        return functools.partial(attempt, functools.partial(work, what, device, shrink))

    report = Report(asked.out, asked.seconds)
    compiler = "triton" if on_card else "llvmlite"
    versions = ", ".join(f"{x} {importlib.metadata.version(x)}" for x in ("torch", compiler))
    report.write(f"{describe(chosen)}; {versions}; 1/{shrink} of the rows")
    _check_families(report, [checks.parity, checks.capture], wanted(families(1)), device)
    peers = [(x, timed(timings.beside_torch_compile, x)) for x in wanted(timings.PEERS)]
    report.table(
        ["Work", "torchbounds", "torch.compile", "Times as fast"], peers[: 4 if on_card else 1]
    )
    report.write(f"\nA copy moves {timings.bandwidth(device, shrink) / 1e12:.3g} TB/s.")
    by_title = {workload.title: workload for workload in workloads()}
    rows = [(x, timed(timings.share_of_bandwidth, by_title[x])) for x in wanted(by_title)]
    report.table(["Work", "Time, and share of that", "In a CUDA graph"], rows)
    torch.cuda.empty_cache()
    _check_families(report, [checks.tuning], wanted(families(1)), device)
    sys.exit(not report.passed)


if __name__ == "__main__":
    main()
