"""A stochastic network's training step, and its certificate."""

import copy
import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

import torchbounds as tb
from benchmarks.timing import Bench

SCALE, BATCH, EXAMPLES = 0.03, 256, 60_000


class HandWritten(nn.Module):
    """A linear layer as it is usually written, with a Gaussian prior about its first weights."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.means = nn.ParameterList(copy.deepcopy([layer.weight, layer.bias]))
        self.logs = nn.ParameterList(torch.full_like(x, math.log(SCALE)) for x in self.means)
        self.origins = [x.detach().clone() for x in self.means]

    def forward(self, x: Tensor) -> Tensor:
        drawn, self.kl = [], x.new_zeros(())
        for mean, log, origin in zip(self.means, self.logs, self.origins, strict=True):
            width = log.exp()
            drawn.append(mean + width * torch.randn_like(mean))
            squares = (width.square() + (mean - origin).square()) / (2 * SCALE**2)
            self.kl = self.kl + (squares - log + (math.log(SCALE) - 0.5)).sum()
        return functional.linear(x, *drawn)


def _network(bench: Bench, width: int) -> nn.Sequential:
    width = max(8, width // bench.shrink)
    layers = nn.Linear(784, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(width, 10)).to(bench.device)


def _stepper(model: nn.Module, kl: Callable[[], Tensor], x: Tensor, y: Tensor) -> Callable:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def step() -> None:
        optimizer.zero_grad()
        (functional.cross_entropy(model(x), y) + kl() / EXAMPLES).backward()
        optimizer.step()

    return step


def _total_kl(model: nn.Sequential) -> Tensor:
    return sum(layer.kl for layer in model if isinstance(layer, HandWritten))


def step(bench: Bench) -> None:
    x, y = bench.weights(BATCH * bench.shrink, 784), torch.arange(BATCH, device=bench.device) % 10
    for width in 100, 600:
        network = _network(bench, width)
        peer = nn.Sequential(*(HandWritten(m) if isinstance(m, nn.Linear) else m for m in network))
        work = {"hand-written": _stepper(peer, functools.partial(_total_kl, peer), x, y)}
        for prior in tb.Gaussian(SCALE), tb.Laplace(SCALE):
            model = tb.nn.Stochastic(copy.deepcopy(network), prior)
            work[prior.family] = _stepper(model, model.kl, x, y)
        taken = bench.time(work, rounds=41)
        for name in "gaussian", "laplace":
            ratio = taken[name] / taken["hand-written"]
            bench.target(f"{name} step / hand-written, layers of {width}", ratio, 1.1)


def certificate(bench: Bench) -> None:
    """Against the closed form for a linear classifier, and in plain passes for a larger one."""
    gaps = []
    for count in 300, 3000, 30_000:
        x, layer = bench.weights(count * bench.shrink, 20), nn.Linear(20, 1, bias=False)
        mean = layer.to(bench.device).weight.detach()[0]
        y = (x @ mean + 0.2 * torch.randn_like(x[:, 0])).sign()
        for width in 0.003, 0.03, 0.3:
            found = tb.nn.certify_risk(tb.nn.Stochastic(layer, tb.Gaussian(0.1), width), (x, y))
            error = torch.special.ndtr(-y * (x @ mean) / (width * x.norm(dim=1))).double().mean()
            gaps.append(100 * (found.risk - float(tb.risk_bound(error, found.kl, count))))
    bench.target("most points above the exact certificate", max(gaps), 1)
    bench.target("fewest points above it", min(gaps), at_least=0)
    network, x = _network(bench, 600), bench.weights(EXAMPLES, 784)
    model, y = tb.nn.Stochastic(network, tb.Gaussian(SCALE)), torch.zeros_like(x[:, 0])
    work = {
        "one plain pass": torch.no_grad()(lambda: [network(part) for part in x.split(1024)]),
        "certify_risk": lambda: tb.nn.certify_risk(model, (x, y)),
    }
    taken = bench.time(work, rounds=1)
    print(f"{taken['certify_risk'] / taken['one plain pass']:11.1f}     plain passes a certificate")
