"""Score a prior for few-shot heads on your embeddings: 5 new classes of 4 examples at a time."""

import argparse

import numpy as np
from benchmarks.heads import against_isotropic

from torchbounds.devices import resolve_device


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="an .npz with X and y: 15 classes or more, of 8 rows or more")
    parser.add_argument("--device", type=resolve_device, default="auto")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    data = np.load(options.file)
    ratio, seconds = against_isotropic(
        data["X"], data["y"], options.device, seed=options.seed, whiten=True
    )
    print(f"{ratio:11.3f}     times the isotropic log-loss, fitted in {seconds:.1f} s")


if __name__ == "__main__":
    main()
