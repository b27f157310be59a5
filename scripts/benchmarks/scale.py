"""Memory, grids, files and growth. Resident memory is read from Linux's /proc."""

import ctypes
import functools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

import torchbounds as tb
from benchmarks import formulas
from benchmarks.bounds import FEATURES, FIVE, ROWS, bound
from benchmarks.families import BALL
from benchmarks.timing import Bench

COMMAND = [
    "evaluate",
    "--prior",
    "student-t",
    "--horizon",
    "250",
    "--likelihood",
    "linear",
    "--json",
]
# A child's rusage starts from its parent's peak, so the child reads its own.
MEASURED = """
import atexit, sys
atexit.register(lambda: print(open("/proc/self/status").read(), file=sys.stderr))
from torchbounds.cli import main
main()
"""


def _bytes(status: str, field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", status)[0])


def _extra_bytes(function: Callable[[], object], device: torch.device) -> int:
    function()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        function()
        return torch.cuda.max_memory_allocated(device) - before
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _bytes(Path("/proc/self/status").read_text(), "VmRSS")
    function()
    return _bytes(Path("/proc/self/status").read_text(), "VmHWM") - before


def memory(bench: Bench) -> None:
    theta = bench.weights(ROWS, FEATURES)
    for prior, method in [
        *((prior, "closed") for prior in FIVE),
        *((prior, "exact") for prior in FIVE[1:3]),
    ]:
        rows = len(theta) // (8 if prior.family == "hierarchical" else 1)
        extra = _extra_bytes(bound(prior, theta, method), bench.device)
        bench.target(f"float64 values a row, {method} {prior.family}", extra / 8 / rows, 12)


def grid(bench: Bench) -> None:
    theta = bench.weights(ROWS, FEATURES)
    axes = {"df": torch.logspace(0, 2, 16), "scale": torch.logspace(-1, 1, 16)}

    def ours() -> torch.Tensor:
        found = tb.evaluate(FIVE[1], theta, BALL, method="closed", grid=axes)
        return torch.stack([found.mean, found.max]).flatten(1)

    settings = torch.cartesian_prod(*axes.values()).T[..., None]
    compiled = torch.compile(functools.partial(formulas.student_t_grid, torch, torch.lgamma))
    work = {
        "256 settings, torchbounds": ours,
        "torch.compile": lambda: compiled(theta, *settings.to(theta)),
    }
    if jax := bench.jax():
        jitted = jax.jit(
            functools.partial(formulas.student_t_grid, jax.numpy, jax.scipy.special.gammaln)
        )
        arrays = [jax.numpy.array(x.cpu().numpy()) for x in (theta, *settings)]
        work["jax.jit"] = lambda: jitted(*arrays).block_until_ready()
    taken = bench.time(work, rounds=5, agree=True)
    if jax:
        bench.target(
            "jax.jit / grid", taken["jax.jit"] / taken["256 settings, torchbounds"], at_least=1
        )


def growth(bench: Bench) -> None:
    shapes = {"base": (2**17, 256), "10 × rows": (10 * 2**17, 256), "10 × columns": (2**17, 2560)}
    data = {name: bench.weights(*shape) for name, shape in shapes.items()}
    for prior, method in (FIVE[1], "closed"), (FIVE[2], "exact"):
        label = f"{method} {prior.family}"
        work = {
            f"{label}, {k}": functools.partial(tb.evaluate, prior, x, BALL, method=method)
            for k, x in data.items()
        }
        (_, base), *larger = bench.time(work).items()
        for name, seconds in larger:
            bench.target(f"{name} / base", seconds / base, 12)


def _run(bench: Bench, *arguments: str) -> tuple[dict, float, int]:
    """The command's result, seconds and peak resident bytes, in a process of its own."""
    command = [sys.executable, "-c", MEASURED, *COMMAND, "--device", str(bench.device), *arguments]
    began = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return json.loads(done.stdout), time.perf_counter() - began, _bytes(done.stderr, "VmHWM")


def _write(path: Path, blocks: int) -> None:
    block = np.random.default_rng(0).standard_normal((10_000, 250), dtype=np.float32)
    with path.open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (blocks * len(block), 250)}
        np.lib.format.write_array_header_1_0(file, header)
        for _ in range(blocks):
            block.tofile(file)


def _just_read(path: Path, size: int) -> None:
    buffer = np.empty(size, np.uint8)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def _uncache(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def large_file(bench: Bench) -> None:
    with tempfile.TemporaryDirectory(dir=bench.scratch) as folder:
        path, peaks = Path(folder) / "weights.npy", []
        for gigabytes in 1, 10:
            _write(path, max(1, 100 * gigabytes // bench.shrink))
            _, seconds, peak = _run(bench, str(path))
            print(
                f"{path.stat().st_size / 1e9:.1f} GB from a new process: {seconds:.1f} s, "
                f"{peak / 1e6:.0f} MB resident"
            )
            peaks.append(peak)
        bench.target("GB resident", peaks[1] / 1e9, 1)
        bench.target("resident for 10 GB / for 1 GB", peaks[1] / peaks[0], 1.2)
        work = {
            f"read by {size} MB": functools.partial(_just_read, path, size << 20)
            for size in (1, 8, 64)
        }
        work["evaluate"] = lambda: tb.evaluate(
            FIVE[1], path, BALL, method="closed", device=bench.device
        )
        for where, before in ("the page cache", None), ("the disk", lambda: _uncache(path)):
            *reads, ours = bench.time(
                work, rounds=3 if before is None else 1, before=before
            ).values()
            bench.target(f"speed / the fastest read from {where}", min(reads) / ours, at_least=0.8)


def bandwidth(bench: Bench) -> None:
    if bench.device.type != "cuda":
        print("needs --device cuda")
        return
    theta = bench.weights(2**23 + 2**18, FEATURES)  # 8.9 GB, and past 2³¹ elements
    copy = torch.empty_like(theta)
    work = {prior.family: bound(prior, theta, "closed") for prior in FIVE}
    taken = bench.time(work | {"sum": theta.sum, "copy": lambda: copy.copy_(theta)})
    best = min(taken["sum"], taken["copy"] / 2)
    print(f"measured bandwidth: {theta.nbytes / best / 1e9:.0f} GB/s")
    for prior in FIVE:
        last = bound(prior, theta[-8:].cpu(), "closed")()
        torch.testing.assert_close(work[prior.family]()[-len(last) :].cpu(), last)
        bench.target(f"{prior.family} / bandwidth", best / taken[prior.family], at_least=0.9)


def wide_rows(bench: Bench) -> None:
    """One row as large as a network, which all of a GPU must share."""
    size = (8 * 10**8 if bench.device.type == "cuda" else 2**27) // bench.shrink
    theta = bench.weights(1, size)
    work = {
        "closed gaussian": bound(FIVE[0], theta, "closed"),
        "exact student-t": bound(FIVE[1], theta, "exact"),
        "exact laplace": bound(FIVE[2], theta, "exact"),
        "theta.sum()": theta.sum,
    }
    bench.time(work, rounds=5)


def billion(bench: Bench) -> None:
    found, seconds, peak = _run(
        bench, "--sample", "gaussian", "--shape", f"{10**9 // bench.shrink},8"
    )
    print(
        f"{found['rows']:,} exact Student-t bounds: {seconds:.0f} s, {peak / 1e6:.0f} MB resident"
    )
