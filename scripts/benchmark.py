"""Time torchbounds beside its peers, and check that their answers agree.

Only ratios within one run mean anything, so each table's entries are timed in turns.
"""

import argparse
import importlib.metadata
import platform
from pathlib import Path

import torch
from benchmarks import (
    bounds,
    calls,
    finetunes,
    fitting,
    heads,
    learner,
    networks,
    scale,
    tables,
    tuning,
)
from benchmarks.timing import Bench

from torchbounds.devices import resolve_device

SECTIONS = {
    "closed": bounds.closed,
    "peers": bounds.peers,
    "exact": bounds.exact,
    "tight": bounds.tight,
    "operations": calls.operations,
    "compiled": calls.compiled,
    "layer": calls.layer_kl,
    "network-step": networks.step,
    "network-certificate": networks.certificate,
    "finetune-gain": finetunes.gain,
    "finetune-files": finetunes.streaming,
    "finetune-step": finetunes.step,
    "tuning": tuning.large,
    "small-tuning": tuning.small,
    "correlated": fitting.correlated,
    "fitting": fitting.fits,
    "coverage": fitting.coverage,
    "learner": learner.linear,
    "heads": heads.synthetic,
    "memory": scale.memory,
    "grid": scale.grid,
    "growth": scale.growth,
    "file": scale.large_file,
    "csv": tables.csv,
    "bandwidth": scale.bandwidth,
    "wide": scale.wide_rows,
    "billion": scale.billion,
}


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.processor()}, {torch.get_num_threads()} threads"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--device", type=resolve_device, default="auto")
    parser.add_argument("--shrink", type=int, default=1, help="divide every size by this")
    parser.add_argument("--scratch", type=Path, help="where the 10 GB file may be written")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"unknown sections {sorted(unknown)}; choose from {', '.join(SECTIONS)}")
    compiler = "triton" if options.device.type == "cuda" else "llvmlite"
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("torch", compiler)]
    print(f"{hardware(options.device)}; {', '.join(versions)}")
    bench = Bench(options.device, options.shrink, options.scratch)
    for name in options.sections or SECTIONS:
        print(f"\n## {name}")
        torch.manual_seed(0)
        SECTIONS[name](bench)
    print(f"\nTargets missed: {'; '.join(bench.missed) or 'none'}")


if __name__ == "__main__":
    main()
