"""A bound on a stochastic classifier's error, from its errors on a sample."""

import contextlib
import math
import numbers
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from torchbounds.bounds.risk import risk_bound
from torchbounds.devices import entry_point
from torchbounds.nn import examples
from torchbounds.nn.draws import Draws
from torchbounds.nn.stochastic import Stochastic
from torchbounds.runs.readable import Readable

_SAMPLES = 200_000  # They keep the Monte Carlo term near half a point, or less.


@dataclass(frozen=True)
class RiskCertificate(Readable):
    """The result of `certify_risk`.

    Attributes:
        risk: With probability 1 − δ, the error on new examples is at most this.
        empirical: The share of the draws that were wrong. It is an estimate, and no bound.
        kl: KL(Q‖prior) in nats, with the price of any `Tunable`.
        samples: How many draws there were: passes × examples.
        examples: How many examples were certified.
        delta: δ, which covers both the examples and the draws.
    """

    risk: float
    empirical: float
    kl: float
    samples: int
    examples: int
    delta: float

    def _lines(self) -> list[tuple[str, str]]:
        rounded_up = math.ceil(self.risk * 1e4) / 1e4
        return [
            ("Risk", f"at most {rounded_up:.2%}, except with probability {self.delta:g}"),
            ("Sampled error", f"{self.empirical:.2%} of {self.samples:,} draws"),
            ("KL", f"{self.kl:.6g} nats"),
            (
                "Assumptions",
                f"{self.examples:,} independent examples from one distribution, which neither the "
                "prior nor the network as it was wrapped has seen; weights drawn for each use",
            ),
        ]


@entry_point
@torch.no_grad()
def certify_risk(
    model: nn.Module, data: Any, delta: float = 0.05, passes: int | None = None
) -> RiskCertificate:
    """With probability 1 − δ, a bound on the 0–1 error of the network with weights drawn from Q.

    It is `risk_bound(empirical, kl, T, delta=δ, samples=passes × T)`, where each of the T examples
    gets a fresh draw in each pass. The examples must be i.i.d., and Q may have been trained on
    them. The prior, and the network as it was when wrapped, must not have seen them.

    Args:
        model: A `Stochastic`, which may be compiled or in DistributedDataParallel. It is run in
            evaluation mode, and gives scores (examples, classes) or one logit an example.
        data: (x, y) or a DataLoader of such pairs. Labels count classes from 0. For one logit,
            which predicts 1 if it is positive, they are 0 and 1 or −1 and 1. A tie is an error.
        delta: The chance that the bound fails, over both the examples and the draws.
        passes: Draws for each example. None takes enough for 200,000 in all.

    Raises:
        ValueError: Also if a frozen parameter or a buffer has changed since the wrapping.
    """
    network = _unwrapped(model)
    if not (isinstance(delta, numbers.Real) and 0 < delta < 1):
        raise ValueError(f"delta must be a probability between 0 and 1; got {delta!r}")
    if passes is not None and not (isinstance(passes, numbers.Integral) and passes > 0):
        raise ValueError(f"passes must be a positive whole number; got {passes!r}")
    if not (expected := examples.count(data)):
        raise ValueError("data holds no examples")
    repeats, kl = int(passes or math.ceil(_SAMPLES / expected)), network._certified_kl()
    draws, like = Draws(network), network._means()[0]
    wrong, seen = like.new_zeros((), dtype=torch.int64), 0
    # The data are read once, so that a loader that shuffles or drops rows gives one sample.
    with _evaluating(network):
        for x, y in examples.batches(data):
            x = x.to(like.dtype if x.is_floating_point() else x.dtype).to(like.device)
            wrong, seen = wrong + _errors(draws, x, y, repeats).to(wrong), seen + len(y)
    network._commitment.require_kept(network._unpaid_for(), network.tunables)
    samples = repeats * seen
    empirical = int(wrong) / samples
    risk = float(risk_bound(empirical, kl, seen, delta=delta, samples=samples))
    return RiskCertificate(risk, empirical, kl, samples, seen, float(delta))


def _unwrapped(model: Any) -> Stochastic:
    while not isinstance(model, Stochastic):
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module
        elif hasattr(model, "_orig_mod"):  # from torch.compile
            model = model._orig_mod
        else:
            raise ValueError(f"model must be a Stochastic; got a {type(model).__name__}")
    return model


@contextlib.contextmanager
def _evaluating(network: nn.Module) -> Iterator[None]:
    for name, part in network.named_modules():
        if isinstance(part, _BatchNorm) and not part.track_running_stats:
            raise ValueError(
                f"{name} normalises by each batch's own statistics, so one example's result "
                "depends on others; use track_running_stats=True"
            )
    modes = {part: part.training for part in network.modules()}
    network.eval()
    try:
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode


def _errors(draws: Draws, x: Tensor, y: Tensor, repeats: int) -> Tensor:
    """How many of `repeats` draws for each example are not strictly right."""
    wrong, done, total = x.new_zeros((), dtype=torch.int64), 0, repeats * len(y)
    while done < total:
        scores = draws(x, done, total)
        if not done:
            labels = _labels(y, scores.shape[1]).to(scores.device)[:, None]
        if scores.shape[1] == 1:
            scores = torch.cat([torch.zeros_like(scores), scores], 1)
        rows = torch.arange(done, done + len(scores), device=scores.device) % len(y)
        own = scores.gather(1, labels[rows])
        wrong = wrong + ((own > scores).sum(1) < scores.shape[1] - 1).sum().to(wrong)
        done += len(scores)
    return wrong


def _labels(y: Tensor, outputs: int) -> Tensor:
    found = set(y.unique().tolist())
    if outputs == 1 and (found <= {0, 1} or found <= {-1, 1}):
        return (y > 0).long()
    if outputs > 1 and all(0 <= label < outputs and label == int(label) for label in found):
        return y.long()
    wanted = "0 and 1, or −1 and 1" if outputs == 1 else f"whole numbers from 0 to {outputs - 1}"
    raise ValueError(f"for this module's outputs, labels must be {wanted}; got {found!r:.80}")
