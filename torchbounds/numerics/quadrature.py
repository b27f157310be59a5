"""Double-exponential rules, which crowd their nodes where there may be a kink or a pole."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torchbounds.numerics.special import LOG_2_PI
from torchbounds.numerics.tensors import everywhere, readable

_REACH = 3.2
_REACHES = 9.0, 16.0, 30.0  # standard deviations
_NODE_COUNTS = 256, 512, 1024, 2048, 4096
GAUSSIAN_NODES = _NODE_COUNTS[0]


def unit_interval(count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Nodes and weights on (0, 1)."""
    t = torch.linspace(-_REACH, _REACH, count, dtype=torch.float64, device=device)
    u = math.pi * t.sinh()
    return u.sigmoid(), u.sigmoid() * (-u).sigmoid() * math.pi * t.cosh() * (
        2 * _REACH / (count - 1)
    )


def gaussian_kl(
    log_density: Callable[[Tensor], Tensor],
    mean: Tensor,
    deviation: Tensor,
    peaks: Sequence[float] = (0.0,),
    tolerance: float = 1e-10,
) -> Tensor:
    """KL(N(mean, deviation²) ‖ p) for each element, plus the quadrature's estimated error.

    `log_density` gets nodes along a new first axis. It may have a kink or fine detail at each of
    the ascending `peaks`, and an integrable pole at a lone peak of 0.
    The range grows until the integrand has died away, and the result is infinite if it never does.
    """
    mean, deviation = torch.broadcast_tensors(mean, deviation)

    def floored(x: Tensor) -> Tensor:
        return log_density(x).clamp(min=-1e200)

    reach = torch.full_like(mean.detach(), _REACHES[0])
    inner = (mean + 0.7 * deviation).detach()[None]
    for wider in (*_REACHES[1:], _REACHES[-1]):
        ends = torch.stack([mean - reach * deviation, mean + reach * deviation]).detach()
        at_ends, nearby = (
            floored(ends).detach().abs().amax(0),
            floored(inner).detach().abs().amax(0),
        )
        cut = at_ends * torch.exp(-reach.square() / 2) > 1e-13 * nearby.clamp(min=1)
        reach = torch.where(cut, wider, reach)
        if everywhere(~cut):
            break
    # Where the error cannot be looked at, one generous rule must do.
    for nodes in _NODE_COUNTS if readable(mean) is not None else _NODE_COUNTS[2:3]:
        cross, error = _cross_entropy(floored, mean, deviation, reach, peaks, nodes)
        if everywhere(~(error > tolerance * cross.abs().clamp(min=1))):
            break
    kl = cross + torch.where(cut, torch.inf, error) - deviation.log() - (LOG_2_PI + 1) / 2
    return kl - kl.detach().clamp(max=0)


def _cross_entropy(
    log_density: Callable[[Tensor], Tensor],
    mean: Tensor,
    deviation: Tensor,
    reach: Tensor,
    peaks: Sequence[float],
    nodes: int,
) -> tuple[Tensor, Tensor]:
    """−E ln p and its estimated error, with the range cut into panels at the peaks.

    Only the nodes' weights depend on the Gaussian, so derivatives never meet a kink.
    """
    center, width, spare = mean.detach(), deviation.detach(), (1,) * mean.ndim
    unit, weights = (x.view(-1, 1, *spare) for x in unit_interval(nodes // 2, mean.device))
    places = torch.stack([torch.full_like(center, peak) for peak in peaks])
    # A peak out of reach cuts at the mean instead.
    places = torch.where((places - center).abs() < reach * width, places, center).sort(0).values
    origins = torch.cat([places[:1], places])
    starts = (origins - center) / width
    lengths = torch.cat([-reach[None], starts[2:], reach[None]]) - starts
    steps = unit * lengths
    z = ((starts + steps) * width + (center - mean)) / deviation
    mass = weights * lengths.abs() * width / deviation * torch.exp(-z.square() / 2 - LOG_2_PI / 2)
    points = origins + torch.where(steps == 0, 1e-20, steps) * width  # never on a pole
    logs = log_density(points.flatten(0, 1)).unflatten(0, (len(unit), -1))
    baseline = (mass.detach() * logs.detach()).sum((0, 1))
    terms = mass * (logs - baseline)
    return -baseline - terms.sum((0, 1)), _roughness(terms.detach()).sum(0)


def _roughness(terms: Tensor) -> Tensor:
    """How much a trapezoid rule's terms ripple at the shortest periods, which bounds its error.

    Odd nodes against even ones is blind to a cusp midway between two. A longer period is not.
    """
    index = torch.arange(len(terms), dtype=terms.dtype, device=terms.device)
    angle = index * (3 * math.pi / 4)
    waves = torch.stack([1 - 2 * (index % 2), angle.cos(), angle.sin()])
    alternating, cosine, sine = torch.tensordot(waves, terms, 1)
    return torch.maximum(alternating.abs(), cosine.hypot(sine))
