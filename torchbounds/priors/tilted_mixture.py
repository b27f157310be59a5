"""The tight bound of one weight whose prior is a mixture of centred Gaussians."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torchbounds.priors import tilted
from torchbounds.priors.tilted import Coordinate, Tilt

_UNDERFLOW = -500.0  # Denormal numbers would be slow.
Term = Callable[[Tensor, Tensor], Sequence[Tensor]]
Components = Callable[..., Sequence[Tensor]]
"""Maps (term, *parameters) to the sums of term(weight, variance) over the components."""


def listed(term: Term, *pairs: Tensor) -> list[Tensor]:
    """Components given as weight, variance, weight, variance, …."""
    parts = [
        term(weight, variance) for weight, variance in zip(pairs[::2], pairs[1::2], strict=True)
    ]
    return [sum(column[1:], column[0]) for column in zip(*parts, strict=True)]


def mixture_coordinate(
    offset: Tensor, h: Tensor, widest: Tensor, components: Components, *parameters: Tensor
) -> Coordinate:
    """b(offset), where no variance is above `widest`. A variance of 0 is a point mass."""
    offset, widest = tilted.folded(offset), widest.detach()

    def own_bounds(weight: Tensor, variance: Tensor) -> list[Tensor]:
        shrink = 1 / (1 + h * variance)
        further = torch.where(offset > 0, offset.square() / 2 * (1 / variance - 1 / widest), 0.0)
        mass = weight * shrink.sqrt() * torch.exp(-further)
        return [mass, mass * variance * shrink]

    # Each Gaussian's own bound, mixed, is valid without any solve.
    mass, spread = (total.detach() for total in components(own_bounds, *parameters))
    fallback = Coordinate(offset.detach().square() / (2 * widest) - mass.log(), spread / mass)
    unit = (h + 1 / widest).sqrt()
    ends = torch.zeros_like(unit), 4 * offset / widest + 100 * unit
    tilt = functools.partial(_tilt, components)
    return tilted.maximize(tilt, ends, unit, fallback, offset, h, widest, *parameters)


def mixture_posterior(
    offset: Tensor, h: Tensor, widest: Tensor, components: Components, *parameters: Tensor
) -> Tilt:
    """The tilt at λ = 0."""
    return _tilt(components, torch.zeros_like(offset), offset, h, widest.detach(), *parameters)


def _tilt(
    components: Components,
    slope: Tensor,
    offset: Tensor,
    h: Tensor,
    widest: Tensor,
    *parameters: Tensor,
) -> Tilt:
    """A component's exponent rises with its variance, so each is measured from the widest's."""
    pull, least_shrink = (slope + h * offset).square(), 1 / (1 + h * widest)

    def moments(weight: Tensor, variance: Tensor) -> list[Tensor]:
        shrink = 1 / (1 + h * variance)
        narrowed, short = variance * shrink, (widest - variance) * shrink * least_shrink
        mass = weight * shrink.sqrt() * (pull * short * -0.5).clamp(min=_UNDERFLOW).exp()
        return [mass, mass * narrowed, mass * shrink, mass * short, mass * narrowed * short]

    mass, *sums = components(moments, *parameters)
    narrowed, shrink, short, product = (total / mass for total in sums)
    peak = (slope.square() / 2 * widest - (slope + h * offset / 2) * offset) * least_shrink
    variance = narrowed + pull * (narrowed * short - product)
    return Tilt(peak + mass.log(), slope * narrowed - offset * shrink, variance)
