"""The large calls by which the GPU kernels are judged, whether estimated or measured."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

import torchbounds as tb
from scripts.benchmarks.families import BALL, STANDARDIZED
from torchbounds.bounds.plan import plan
from torchbounds.kernels.moments import PanelMoments
from torchbounds.priors.common.routes import from_summary, summarize
from torchbounds.tuning.batch import WeightBatch
from torchbounds.tuning.compression import MeanAndSpread

USUAL, LAYER = (2**23, 256), (4096, 4096)
PRIORS = {
    "gaussian": tb.Gaussian(1.0),
    "laplace": tb.Laplace(1.0),
    "student-t": tb.StudentT(4.0, 1.0),
    "spike": tb.SpikeAndSlab(0.5, 1.0),
    "hierarchy": tb.HierarchicalGaussian([1.0, 0.5]),
    "horseshoe": tb.Horseshoe(1.0),
    "mixture": tb.ScaleMixture([0.5, 0.3, 0.2], [0.1, 0.5, 2.0]),
}


class Workload(NamedTuple):
    """`call` takes θ, and a layer's takes a deviation for each weight too."""

    name: str
    shape: tuple[int, ...]
    call: Callable[..., object]
    steps: tuple[int, ...] = (0,)  # that an outer and an inner loop typically take

    @property
    def title(self) -> str:
        return f"{self.name} {'×'.join(map(str, self.shape))}"

    @property
    def is_layer(self) -> bool:
        return self.name.startswith("layer")

    @property
    def least_bytes(self) -> int:
        """A bound reads θ once. A layer reads two tensors twice, and writes their gradients."""
        return (24 if self.is_layer else 4) * math.prod(self.shape) + 8 * self.shape[0]


def _bound(name: str, method: str, design: tb.Design = BALL) -> Callable[[Tensor], object]:
    return lambda theta: tb.regret_bound(PRIORS[name], theta, design, method=method, check=False)


def _layer_step(name: str) -> Callable[[Tensor, Tensor], object]:
    def step(mean: Tensor, deviation: Tensor) -> object:
        inputs = mean.requires_grad_(), deviation.requires_grad_()
        kl = tb.kl_divergence(PRIORS[name], *inputs, check=False)
        return torch.autograd.grad(kl.sum(), inputs)

    return step


def _equal_shares(theta: Tensor) -> Tensor:
    return theta.new_ones((), dtype=torch.float64).expand(len(theta))


def _mean_and_spread(theta: Tensor) -> None:
    MeanAndSpread().add(WeightBatch(theta, slice(0, len(theta)), _equal_shares(theta)))


def _bins(theta: Tensor) -> None:
    PanelMoments(2.0**-14, 3, theta.device).add(theta, None, _equal_shares(theta)[:, None])


def _grid(theta: Tensor) -> None:
    """The launches of `evaluate` for a chunk: summaries, their bins, and every setting."""
    prior, device = PRIORS["student-t"], theta.device
    layout, spec, _ = plan(prior, theta.shape, BALL, "closed", None, theta.dtype, device)
    _bins(summarize(layout.prior(prior), theta, spec))
    priors = tb.StudentT(4.0, torch.ones(256, 1, 1, dtype=torch.float64))
    layout, spec, _ = plan(priors, (1, *theta.shape), BALL, "closed", None, torch.float64, device)
    from_summary(layout.prior(priors), theta.new_ones(1, 512, 1, dtype=torch.float64), spec)


def workloads() -> Iterator[Workload]:
    for rows, n in USUAL, (2**26, 16), (2**20, 1000), (2**14, 50257), (133, 2**22), (8, 10**8):
        for name in "gaussian", "laplace", "student-t", "spike":
            yield Workload(f"closed {name}", (rows, n), _bound(name, "closed"))
        yield Workload("closed hierarchy", (rows // 8, 8, n), _bound("hierarchy", "closed"))
        yield Workload("exact laplace", (rows, n), _bound("laplace", "exact"), (2,))
        yield Workload("exact student-t", (rows, n), _bound("student-t", "exact"), (2, 29))
    yield Workload("tight horseshoe", USUAL, _bound("horseshoe", "tight", STANDARDIZED), (2, 140))
    for name in "gaussian", "laplace", "student-t", "spike", "horseshoe", "mixture":
        yield Workload(f"layer {name}", LAYER, _layer_step(name))
    yield Workload("tune: mean and spread", (2**19, 256), _mean_and_spread)
    yield Workload("tune: bins", (2**19, 256), _bins)
    yield Workload("grid of 256 student-t", (2**21, 256), _grid)
