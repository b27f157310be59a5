"""A stochastic network's training step, and its certificate."""

import copy
import functools
import importlib.util
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

import torchbounds as tb
from benchmarks.scale import _extra_bytes
from benchmarks.timing import Bench

SCALE, BATCH, EXAMPLES = 0.03, 256, 60_000
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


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
    _convolution(bench)
    _frozen_encoder(bench)


def _convolution(bench: Bench) -> None:
    """Few weights and large activations: each image's take 2 MB, and as much again after ReLU."""
    layers = nn.Conv2d(1, 128, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    network = nn.Sequential(*layers, nn.Linear(128, 2)).to(bench.device)
    model, x = tb.nn.Stochastic(network, tb.Gaussian(SCALE)), bench.weights(800, 1, 64, 64)
    y = torch.zeros(len(x))
    plain = _extra_bytes(
        torch.no_grad()(lambda: [network(part) for part in x.split(32)]), bench.device
    )
    certifying = _extra_bytes(lambda: tb.nn.certify_risk(model, (x, y), passes=1), bench.device)
    print(f"{plain / 1e6:11.0f} MB  a plain pass of the convolution, 32 images at a time")
    print(f"{certifying / 1e6:11.0f} MB  its certificate")
    bench.target("memory of the certificate / the plain pass", certifying / max(plain, 1), 1)


class MeanPooled(nn.Module):
    """A linear head on the mean of a frozen encoder's tokens."""

    def __init__(self, encoder: nn.Module, features: int) -> None:
        super().__init__()
        self.encoder, self.head = encoder.requires_grad_(False), nn.Linear(features, 2)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        tokens = self.encoder(input_ids, attention_mask=attention_mask).last_hidden_state
        mask = attention_mask[..., None]
        return self.head((tokens * mask).sum(1) / mask.sum(1))


def _frozen_encoder(bench: Bench) -> None:
    """On 2,000 texts of 8 to 32 random tokens, padded to 32."""
    if not importlib.util.find_spec("transformers"):
        print(f"transformers is not installed, so {ENCODER} is left out")
        return
    from transformers import AutoModel

    encoder = AutoModel.from_pretrained(ENCODER)
    network = MeanPooled(encoder, encoder.config.hidden_size).to(bench.device).eval()
    count = max(1, 2000 // bench.shrink)
    mask = (torch.arange(32) < torch.randint(8, 33, (count, 1))).long().to(bench.device)
    ids = torch.randint_like(mask, 1000, encoder.config.vocab_size) * mask
    model = tb.nn.Stochastic(network, tb.Gaussian(SCALE))
    data = {"input_ids": ids, "attention_mask": mask, "labels": torch.randint(2, (count,))}
    batches = list(zip(ids.split(64), mask.split(64), strict=True))
    work = {
        "one plain pass of the encoder": torch.no_grad()(lambda: [network(*x) for x in batches]),
        "certify_risk": lambda: tb.nn.certify_risk(model, data),
    }
    plain_seconds, seconds = bench.time(work, rounds=1).values()
    bench.target("plain passes a certificate, on a frozen encoder", seconds / plain_seconds, 3)
