"""The distribution of the next target, under a mixture of Gaussian linear predictors."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, distributions
from torch.nn.functional import logsigmoid

from torchbounds.inference.online import observations
from torchbounds.likelihoods import Likelihood


def summary(likelihood: Likelihood, mean: Tensor, root: Tensor) -> Tensor:
    """What `mixed` needs of each Gaussian, (…, J, ·), from means (…, J, K) and their roots."""
    if likelihood._has_classes:
        return observations.class_log_probs(mean, observations.class_covariance(root))
    if likelihood._is_one_choice:
        odds = observations.log_odds(mean, root)
        return logsigmoid(torch.stack([-odds, odds], -1))
    variance = root.square().sum(-1)
    if likelihood._has_noise:
        variance = variance + likelihood._noise_like(mean).square().unsqueeze(-1)
    return torch.cat(torch.broadcast_tensors(mean, variance.sqrt()), -1)


def mixed(likelihood: Likelihood, log_shares: Tensor, parts: Tensor) -> distributions.Distribution:
    """Nothing is validated, since that would wait for the device."""
    if likelihood._is_one_choice:
        logits = (log_shares.unsqueeze(-1) + parts).logsumexp(-2)
        if likelihood._has_classes:
            return distributions.Categorical(logits=logits, validate_args=False)
        return distributions.Bernoulli(logits=logits[..., 1] - logits[..., 0], validate_args=False)
    alone = parts.shape[-2] == 1
    loc, scale = (parts[..., 0, :] if alone else parts).unbind(-1)
    each: distributions.Distribution = Compound(likelihood, loc, scale)
    if likelihood._has_noise:
        each = distributions.Normal(loc, scale, validate_args=False)
    if alone:
        return each
    choice = distributions.Categorical(logits=log_shares, validate_args=False)
    return distributions.MixtureSameFamily(choice, each, validate_args=False)


class Compound(distributions.Distribution):
    """y ~ likelihood(η) with η ~ N(loc, scale²). For counts, that is the Poisson-lognormal."""

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, likelihood: Likelihood, loc: Tensor, scale: Tensor) -> None:
        self.likelihood, self.loc, self.scale = likelihood, loc, scale
        super().__init__(loc.shape, validate_args=False)

    @property
    def support(self) -> distributions.constraints.Constraint:
        return self.likelihood._support

    @property
    def mean(self) -> Tensor:
        return self._moments()[0].view(self.batch_shape)

    @property
    def variance(self) -> Tensor:
        return self._moments()[1].view(self.batch_shape)

    def _moments(self) -> tuple[Tensor, Tensor]:
        variance = self.scale.reshape(-1, 1, 1).square()
        return self.likelihood._predictive(self.loc.reshape(-1, 1), variance)

    def log_prob(self, value: Tensor) -> Tensor:
        y = torch.as_tensor(value).to(self.loc)
        return observations.integrand(self.likelihood, y, self.loc, self.scale)[1].logsumexp(-1)

    @torch.no_grad()
    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        z = self.loc.new_empty(self._extended_shape(torch.Size(sample_shape))).normal_()
        return self.likelihood.sample((self.loc + self.scale * z).unsqueeze(-1))
