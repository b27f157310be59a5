"""One part of the learner's posterior: all that stems from a prior which is not a `Mixture`."""

import dataclasses
from collections.abc import Iterator
from typing import Self

import torch
from torch import Tensor

from torchbounds.inference.online.components import (
    ROUGH_NOISE_NODES,
    Resolution,
    as_gaussians,
    noise_rule,
)
from torchbounds.inference.online.ep_sites import EPSites
from torchbounds.inference.online.gaussians import Gaussians
from torchbounds.inference.online.observations import observe
from torchbounds.likelihoods import Likelihood
from torchbounds.priors import Mixture, Prior


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    gaussians: Gaussians
    quadrature_error: Tensor  # (J,), as in `Components`
    noise_factors: Tensor  # (J,) or (1,)
    prior: Prior  # with an axis for J
    sites: EPSites | None

    def likelihood(self, given: Likelihood, noise: Tensor) -> Likelihood:
        """For each of the Gaussians, in tasks whose typical noise is this (…)."""
        if not given._has_noise:
            return given
        return given._with_noise(noise.unsqueeze(-1) * self.noise_factors)

    def numbers_after(self, rank: int) -> int:
        """How many it holds for a task, once an observation of this rank is in."""
        size = self.gaussians.mean.shape[-1]
        return len(self.quadrature_error) * (
            size**2 if self.sites else self.gaussians.numbers_after(rank)
        )

    def updated(
        self,
        likelihood: Likelihood,
        x: Tensor,
        y: Tensor,
        offset: Tensor | None,
        where: Tensor | None,
    ) -> Self:
        """For inputs (…, K, D), offsets (…, 1 or K), and the rest (…, 1)."""
        mean, root = self.gaussians.project(x)
        mean = mean if offset is None else mean + offset.unsqueeze(-2)
        log_prob, axes, step, shrink = observe(likelihood, y, mean, root)
        if where is not None:
            log_prob, where = log_prob.where(where, 0.0), where.unsqueeze(-1)
            step, shrink = step.where(where, 0.0), shrink.where(where, 0.0)
        gaussians, sites = self.gaussians.observed(axes, step, shrink), self.sites
        gaussians = dataclasses.replace(gaussians, log_weights=gaussians.log_weights + log_prob)
        if sites is not None:
            sites, gaussians = sites.refitted(self.prior, gaussians, where)
        return dataclasses.replace(self, gaussians=gaussians, sites=sites)

    def state(self) -> dict[str, Tensor]:
        """The tensors that rows change."""
        return vars(self.gaussians) | (vars(self.sites) if self.sites else {})

    def with_state(self, state: dict[str, Tensor]) -> Self:
        gaussians = Gaussians(*(state[name] for name in vars(self.gaussians)))
        sites = self.sites and EPSites(*(state[name] for name in vars(self.sites)))
        return dataclasses.replace(self, gaussians=gaussians, sites=sites)

    def restored(self, state: dict[str, Tensor], tasks: tuple[int, ...]) -> Self:
        """With a stored state, if each tensor has a shape that this part's could have come to."""
        count, size = len(self.quadrature_error), self.gaussians.mean.shape[-1]
        pending, width = state["right"].shape[-2:]
        ends = {"log_weights": (), "mean": (size,), "precision": (size,), "shift": (size,)}
        ends |= {"left": (pending, size), "right": (pending, width)}
        own = size if state["scale"].shape[-1:] != (0,) else 0
        ends |= {"scale": (own,), "factor": (size, width - own)}
        for name, tensor in state.items():
            lead = tensor.ndim - len(ends[name])
            axes = zip(tensor.shape[:lead][::-1], (count, *tasks[::-1]), strict=False)
            fits = 0 < lead <= len(tasks) + 1 and all(have in (1, want) for have, want in axes)
            if not fits or tensor.shape[lead:] != ends[name] or tensor.dtype != torch.float64:
                raise ValueError(
                    f"the state's {name} is {tensor.dtype} of shape {tuple(tensor.shape)}"
                )
        return self.with_state(state)

    def to(self, device: torch.device) -> Self:
        moved = self.with_state({name: x.to(device) for name, x in self.state().items()})
        fixed = {
            name: getattr(self, name).to(device)
            for name in ("quadrature_error", "noise_factors", "prior")
        }
        return dataclasses.replace(moved, **fixed)


def first_parts(
    prior: Prior,
    batch: tuple[int, ...],
    shape: tuple[int, ...],
    noise_spread: float,
    resolution: Resolution,
) -> Iterator[Part]:
    """For a prior as `Layout.prior` leaves it, on weights of this shape for this batch of tasks."""
    if type(prior) is Mixture:  # A subclass may have another density.
        for weight, component in prior._mixture_parts():
            for part in first_parts(component, batch, shape, noise_spread, resolution):
                log_weights = part.gaussians.log_weights + weight.flatten(-len(shape))
                yield part.with_state(part.state() | {"log_weights": log_weights})
        return
    if noise_spread:
        resolution = resolution._replace(most=resolution.most // ROUGH_NOISE_NODES)
    zero, sites = torch.zeros(1, dtype=torch.float64), None
    if components := as_gaussians(prior, shape, resolution):
        gaussians, quadrature_error = components
    elif len(shape) > 1:
        raise ValueError(f"a learner cannot share weights between tasks as {prior!r:.80} does")
    else:
        prior = prior._map(lambda name, x, declared: x.detach().unsqueeze(-2 - declared.is_matrix))
        sites = EPSites.first(prior, zero.new_empty(*batch, 1, *shape))
        gaussians, quadrature_error = sites.gaussians(), zero
    count, factors = len(quadrature_error), 1 + zero
    if noise_spread:
        log_weights, factors, own = noise_rule(noise_spread, fine=count == 1 and not sites)
        each = torch.arange(count).repeat_interleave(len(factors))
        scale = gaussians.scale[..., each, :] if count > 1 else gaussians.scale
        log_weights = gaussians.log_weights[..., each] + log_weights.repeat(count)
        gaussians = dataclasses.replace(gaussians, log_weights=log_weights, scale=scale)
        quadrature_error, factors = (
            quadrature_error[each] + own.repeat(count),
            factors.repeat(count),
        )
    yield Part(gaussians, quadrature_error, factors, prior, sites)
