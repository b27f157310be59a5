"""A bound on a stochastic classifier's error, from its errors on a sample."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from torchbounds.bounds.risk import risk_bound
from torchbounds.devices import entry_point
from torchbounds.nn.as_wrapped import as_wrapped
from torchbounds.nn.batches import Inputs
from torchbounds.nn.draws import Draws
from torchbounds.nn.examples import Examples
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
        samples: How many draws there were: passes × rows.
        examples: How many independent examples were certified.
        delta: δ, which covers both the examples and the draws.
        copies: How many more rows there were, each equal to one of those examples.
    """

    risk: float
    empirical: float
    kl: float
    samples: int
    examples: int
    delta: float
    copies: int = 0

    def _lines(self) -> list[tuple[str, str]]:
        rounded_up = math.ceil(self.risk * 1e4) / 1e4
        copies = (
            f"{self.copies:,} rows equal an earlier one, and are not counted as examples; if they "
            "are separate observations, pass independent_rows=True"
        )
        return [
            ("Risk", f"at most {rounded_up:.2%}, except with probability {self.delta:g}"),
            ("Sampled error", f"{self.empirical:.2%} of {self.samples:,} draws"),
            ("KL", f"{self.kl:.6g} nats"),
            (
                "Assumptions",
                f"{self.examples:,} independent examples from one distribution, which neither the "
                "prior nor the network as first wrapped has seen; weights drawn for each use",
            ),
            *([("Copies", copies)] if self.copies else []),
        ]


@entry_point
@torch.no_grad()
def certify_risk(
    model: nn.Module,
    data: Any,
    delta: float = 0.05,
    passes: int | None = None,
    *,
    independent_rows: bool = False,
) -> RiskCertificate:
    """With probability 1 − δ, a bound on the 0–1 error of the network with weights drawn from Q.

    It is `risk_bound(empirical, kl, T, delta=δ, samples=passes × T)`, where each of the T examples
    gets a fresh draw in each pass. The examples must be i.i.d., and Q may have been trained on
    them. The prior, and the network as it was when first wrapped, must not have seen them.

    Equal rows may be copies, or may be equal by chance. The bound holds either way: T counts them
    once, and the error is that over all rows or over the different ones, whichever is worse.

    Args:
        model: A `Stochastic`, which may be compiled, averaged or in DistributedDataParallel. It is
            run in evaluation mode and left as it was. It gives scores (examples, classes) or one
            logit an example, as a tensor or as its output's `logits`.
        data: (x, y), a dictionary with "labels", or a DataLoader of either. x is a tensor, an
            array, a DataFrame, a tuple of arguments or a dictionary of keywords. Labels count
            classes from 0. For one logit, which predicts 1 if it is positive, they are 0 and 1 or
            −1 and 1. A tie is an error.
        delta: The chance that the bound fails, over both the examples and the draws.
        passes: Draws for each row. None takes enough for 200,000 in all.
        independent_rows: States that equal rows are separate observations, so that each counts.

    Raises:
        ValueError: Also if anything that no KL pays for has changed since the first wrapping.

    Example:
        >>> layer = torch.nn.Linear(1, 1, bias=False)
        >>> _ = torch.nn.init.ones_(layer.weight)  # always right, as every x is positive
        >>> model = tb.nn.Stochastic(layer, tb.Gaussian(0.01))
        >>> x, y = torch.linspace(1, 2, 100)[:, None], torch.ones(100)
        >>> certificate = tb.nn.certify_risk(model, (x, y))
        >>> round(certificate.risk, 2)  # no errors, no KL: about 1 − (0.05/(2 √100))^(1/100)
        0.06
    """
    network = _unwrapped(model)
    if not (isinstance(delta, numbers.Real) and 0 < delta < 1):
        raise ValueError(f"delta must be a probability between 0 and 1; got {delta!r}")
    if passes is not None and not (isinstance(passes, numbers.Integral) and passes > 0):
        raise ValueError(f"passes must be a positive whole number; got {passes!r}")
    examples = Examples(data, network.module, independent_rows)
    passes = int(passes or math.ceil(_SAMPLES / max(examples.count(), 1)))
    with as_wrapped(network) as wrapped:
        kl = network._certified_kl()
        errors, is_new = _errors(Draws(network, wrapped), examples, passes, network._means()[0])
    distinct = int(is_new.sum())

    def bound(counted: Tensor) -> float:
        samples = passes * len(counted)
        error = int(counted.sum()) / samples
        return float(risk_bound(error, kl, distinct, delta=delta, samples=samples))

    return RiskCertificate(
        risk=max(bound(errors), bound(errors[is_new])),
        empirical=int(errors.sum()) / (passes * len(errors)),
        kl=kl,
        samples=passes * len(errors),
        examples=distinct,
        delta=float(delta),
        copies=len(errors) - distinct,
    )


def _unwrapped(model: Any) -> Stochastic:
    while not isinstance(model, Stochastic):
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel | AveragedModel):
            model = model.module
        elif hasattr(model, "_orig_mod"):  # from torch.compile
            model = model._orig_mod
        else:
            raise ValueError(f"model must be a Stochastic; got a {type(model).__name__}")
    return model


def _errors(draws: Draws, examples: Examples, passes: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, how many of its draws were wrong, and whether it is a new example."""
    errors, are_new = [], []
    for inputs, labels, is_new in examples:
        errors.append(_wrong_draws(draws, inputs.like(like), labels, passes))
        are_new.append(is_new)
    if not any(is_new.any() for is_new in are_new):
        raise ValueError("data holds no examples; if it can be read only once, give `passes`")
    return torch.cat(errors).cpu(), torch.cat(are_new)


def _wrong_draws(draws: Draws, inputs: Inputs, y: Tensor, passes: int) -> Tensor:
    """How many of each row's draws are not strictly right."""
    wrong, labels = torch.zeros(len(y), dtype=torch.int64, device=inputs.device), None
    for rows, scores in draws.scores(inputs, passes):
        if labels is None:
            labels = _labels(y, scores.shape[2]).to(inputs.device)
        scores = scores.to(inputs.device)
        if scores.shape[2] == 1:
            scores = torch.cat([torch.zeros_like(scores), scores], 2)
        own = scores.gather(2, labels[rows, None, None].expand(-1, scores.shape[1], 1))
        wrong[rows] += ((own > scores).sum(2) < scores.shape[2] - 1).sum(1)
    return wrong


def _labels(y: Tensor, outputs: int) -> Tensor:
    found = set(y.unique().tolist())
    if outputs == 1 and (found <= {0, 1} or found <= {-1, 1}):
        return (y > 0).long()
    if outputs > 1 and all(0 <= label < outputs and label == int(label) for label in found):
        return y.long()
    wanted = "0 and 1, or −1 and 1" if outputs == 1 else f"whole numbers from 0 to {outputs - 1}"
    raise ValueError(f"for this module's outputs, labels must be {wanted}; got {found!r:.80}")
