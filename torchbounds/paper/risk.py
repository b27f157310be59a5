"""Section 3: from a KL or a regret bound to risk, for i.i.d. data and a loss in [0, 1]."""

from torch import Tensor
from torch.distributions import constraints

from torchbounds.bound import Bound
from torchbounds.numerics.tensors import TensorLike
from torchbounds.paper.arguments import Arguments
from torchbounds.priors.fields import probability

_ABOVE_HALF = constraints.greater_than(0.5)


def risk_gap(
    kl: TensorLike, sample_size: TensorLike, *, delta: TensorLike = 0.05, kappa: TensorLike = 1.0
) -> Tensor:
    """Theorem 3.1: with probability 1 − δ, |risk − empirical risk| ≤ √(κ (KL + ln(κ′/δ))/T).

    κ′ = 2κ/(2κ − 1). The prior and κ > ½ must be fixed before the T examples are seen. The
    arguments broadcast together, one element a bound.

    Example:
        >>> gap = tb.paper.risk_gap(kl=2.0, sample_size=100)
        >>> round(gap.item(), 4)  # √((2 + ln(2/0.05))/100)
        0.2385
    """
    given = Arguments(kl, "kl", axes=0)
    divergence = given.take(kl, "kl", constraints.nonnegative)
    factor, chance = (
        given.take(kappa, "kappa", _ABOVE_HALF),
        given.take(delta, "delta", probability),
    )
    confidence = (2 * factor / ((2 * factor - 1) * chance)).log()
    size = given.take(sample_size, "sample_size")
    return given.result((factor * (divergence + confidence) / size).sqrt())


def risk_gap_from_regret(
    regret: Bound | TensorLike,
    sample_size: TensorLike,
    *,
    delta: TensorLike = 0.05,
    kappa: TensorLike = 1.0,
) -> Tensor:
    """Theorem 3.2: `risk_gap` for the Bayesian posterior, with a regret bound in place of its KL.

    The regret bound must be taken at the weights that minimise the log-loss on the T examples.
    At any other θ it need not exceed the posterior's KL.

    Example:
        >>> gap = tb.paper.risk_gap_from_regret(regret=2.0, sample_size=100)
        >>> round(gap.item(), 4)  # √((2 + ln(2/0.05))/100)
        0.2385
    """
    value = regret.value if isinstance(regret, Bound) else regret
    return risk_gap(value, sample_size, delta=delta, kappa=kappa)
