"""The cap on every coordinate's cost that makes cap + Σᵢ KLᵢ least.

Each coordinate has options of falling cost and rising KL, and may mix two neighbours. Lowering
the cap forces it along them, at a price in KL that lies between those options' `shares`. The best
cap is the lowest one above which the prices sum to less than 1. It is found as each coordinate's
first option within it, which is all that a differentiable value needs.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from torchbounds.bound import Bound
from torchbounds.numerics.primitives import LookupTable, is_narrow, iterate, look_up, rounding

Options = Callable[[Tensor], Sequence[Tensor]]
"""Maps each coordinate's choice of option to its KL and its cost."""

_MOST_TRIALS = 100
_BOLD_TRIALS = 3


def capped(option: Options, within: Tensor) -> Bound:
    """The bound when the cap is the highest cost among the options `within` it.

    That is valid for any choice of options.
    """
    (loose_kl, high), (kl, low) = option((within - 1).clamp(min=0)), option(within)
    cap = low.amax(-1, keepdim=True)
    mixes = high > cap
    share = torch.where(mixes, (high - cap) / torch.where(mixes, high - low, 1.0), 0.0)
    total = (loose_kl + share * (kl - loose_kl)).sum(-1, keepdim=True) * (1 + rounding(kl))
    return Bound(total + cap * (1 + rounding(low)), total, None)


def first_within_cap(kl: Tensor, cost: Tensor, shares: Tensor) -> Tensor:
    """Each coordinate's first option within the best cap, by sorting them all.

    The options lie along the first axis. This is the reference for `least_capped`.
    """
    kl, cost = kl.movedim(0, -1), cost.movedim(0, -1)
    prices = (kl.diff() / -cost.diff()).nan_to_num(0.0).clamp(shares[:-1], shares[1:])
    edge = torch.zeros_like(prices[..., :1])
    rises = prices.diff(prepend=edge, append=edge + 2).flatten(-2)
    costs, order = cost.flatten(-2).sort(-1, descending=True)
    cap = costs.gather(-1, (rises.gather(-1, order).cumsum(-1) < 1).sum(-1, keepdim=True))
    return (cost <= cap.unsqueeze(-1)).byte().argmax(-1)


def price_limits(shares: np.ndarray) -> np.ndarray:
    """The least and the greatest price of moving on to each option, as (2, options)."""
    return np.stack([np.r_[0.0, shares[:-1]], np.r_[0.0, shares[1:]]])


def least_capped(option: Options, count: Tensor, limits: LookupTable) -> Bound:
    """The bound at the best cap, by a search that looks at few of the options.

    Each trial moves one end of a bracket to the cost of an option.
    """
    first_cost = option(torch.zeros_like(count))[1]
    last = torch.zeros_like(first_cost) + (count - 1)
    tie = 1 + (2e-6 if is_narrow(first_cost) else 1e-10)

    def first_within(cap: Tensor) -> Tensor:
        def halve(low: Tensor, high: Tensor) -> list[Tensor]:
            middle = ((low + high) * 0.5).floor()
            over = option(middle)[1] > cap
            low, high = torch.where(over, middle + 1, low), torch.where(over, high, middle)
            return [low.minimum(high), high, low >= high]

        return iterate(torch.zeros_like(last), [last], halve, 16)[0]

    def trial(cap: Tensor, low: Tensor, high: Tensor, tried: Tensor) -> list[Tensor]:
        within = first_within(cap)
        (loose_kl, loose_cost), (kl, cost) = option((within - 1).clamp(min=0)), option(within)
        least, greatest = look_up(within, limits)
        price = (kl - loose_kl) / (loose_cost - cost)
        total = torch.where(price > least, price.minimum(greatest), least).sum(-1, keepdim=True)
        above = torch.where(loose_cost > cap, loose_cost, math.inf).amin(-1, keepdim=True)
        low = torch.where(total < 1, low, above)
        high = torch.where(total < 1, cost.amax(-1, keepdim=True).minimum(high), high)
        # Prices fall about as 1/cap, which gives good guesses until the steps show.
        guess = cap * total
        bold = (guess > low) & (guess * tie < high) & (tried < _BOLD_TRIALS)
        following = torch.where(bold, guess, (low * high).sqrt())
        return [following, low, high, tried + 1, ~(high > low * tie)]

    low, high = (x.amax(-1, keepdim=True) for x in (option(last)[1], first_cost))
    high = high.maximum(low)
    start = (low * high).sqrt()
    high = iterate(start, [low, high, torch.zeros_like(low)], trial, _MOST_TRIALS)[2]
    return capped(option, first_within(high))
