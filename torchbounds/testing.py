"""The contract that every prior keeps, as a check for users' own families."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor
from torch.testing import assert_close
from torch.utils import _pytree as pytree

from torchbounds.audit import trials
from torchbounds.audit.adversary import comparators
from torchbounds.bounds.regret import kl_divergence, regret_bound
from torchbounds.design import Design
from torchbounds.devices import entry_point
from torchbounds.likelihoods import Linear
from torchbounds.priors import Prior
from torchbounds.priors.fields import Declaration

__all__ = ["check_prior"]

_METHODS = ("closed", "exact", "tight")


@entry_point
def check_prior(prior: Prior, shape: tuple[int, ...] | None = None) -> None:
    """Raise an AssertionError that names the first rule which the prior's bounds break.

    It checks batching, broadcasting, precision, the order of the methods, that φ is a minimum,
    first and second derivatives, and vmap. If the prior defines `log_prob`, an adversary also plays
    against its real learner, whose regret no bound may undercut. That is the only check of the
    KL's value, so define it.

    Args:
        prior: One prior, not a batch of them.
        shape: The shape of one θ, (n,) or (K, n). By default the smallest that fits the prior
            with at least 3 features.

    Example:
        >>> tb.testing.check_prior(tb.Gaussian(1.0)) is None  # it breaks no rule
        True
    """
    prior = prior._map(lambda name, value, _: value.detach().cpu().double())
    shape = tuple(shape or _smallest_shape(prior))
    random = torch.Generator().manual_seed(0)
    theta = comparators(prior, (1, *shape)[-2:], 6, random).view(6, *shape)
    spread = float((theta[0] - theta[1]).square().mean().sqrt())
    likelihood = Linear(spread)
    for design in Design.ball(20, likelihood), Design.standardized(20, likelihood):
        values = [_check_method(prior, theta, design, method) for method in _METHODS]
        for higher, lower in itertools.pairwise(values):
            _require((higher >= lower * (1 - 1e-8)).all(), "closed ≥ exact ≥ tight does not hold")
        _check_derivatives(prior, theta[[0, 2]], design)
        if type(prior).log_prob is not Prior.log_prob:
            _check_against_the_learner(prior, design, shape)
    for factor in 1e-3, 1.0, 30.0:
        kl = kl_divergence(prior, theta, factor * spread)
        _require(
            (kl >= 0).all() and kl.isfinite().all(), f"the KL must be finite and ≥ 0; got {kl}"
        )


def _require(condition: Tensor | bool, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def _same(found: Tensor, expected: Tensor, rule: str, tolerance: float = 1e-8) -> None:
    assert_close(
        found, expected, rtol=tolerance, atol=tolerance, msg=lambda detail: f"{rule}\n{detail}"
    )


def _smallest_shape(prior: Prior) -> tuple[int, ...]:
    shapes = [d.weights_shape(v) for _, v, d in prior._hyperparameters()]
    groups = getattr(getattr(prior, "components", [prior])[0], "groups", ())
    given = torch.broadcast_shapes(
        *shapes, (len(groups[0]), 1) if groups else (1,) * prior._event_axes
    )
    return tuple(size if size > 1 else 3 for size in given)


def _check_method(prior: Prior, theta: Tensor, design: Design, method: str) -> Tensor:
    ask = functools.partial(regret_bound, prior, design=design, method=method)
    bound = ask(theta)
    value = bound.value
    _require(value.shape == theta.shape[:1], f"expected one bound a row; got shape {value.shape}")
    _require(value.isfinite().all(), f"the {method} bound is not finite: {value}")
    _require(
        ((bound.kl >= 0) & (bound.kl <= value)).all(),
        f"the KL must lie in [0, bound]; got {bound.kl}",
    )
    _same(torch.stack([ask(row).value for row in theta]), value, "a batch must equal its rows")
    _same(torch.func.vmap(ask)(theta).value, value, "vmap must equal a batch")
    _same(
        ask(theta.float()).value,
        ask(theta.float().double()).value.float(),
        "float32 must agree",
        1e-5,
    )

    def doubled(name: str, field: Tensor, declared: Declaration) -> Tensor:
        kept = field.shape[: declared.stacked]
        spare = theta.ndim + declared.is_matrix + len(kept) - field.ndim
        padded = field.reshape(*kept, *(1,) * spare, *field.shape[len(kept) :])
        return torch.stack([padded, padded], len(kept))

    pair = regret_bound(prior._map(doubled), theta, design, method=method).value
    _same(pair, value.expand(2, -1), "a batch of priors must equal each of them")
    if bound.phi is not None and method != "tight":
        _same(ask(theta, phi=bound.phi).value, value, "passing Bound.phi back must change nothing")
        _same(
            kl_divergence(prior, theta, bound.phi, method=method),
            bound.kl,
            "Bound.kl must be the KL",
        )
        for factor in 0.99, 1.01:
            moved = ask(theta, phi=factor * bound.phi).value
            _require((moved >= value * (1 - 1e-9)).all(), f"φ × {factor} gives a lower bound")
    return value


def _check_derivatives(prior: Prior, theta: Tensor, design: Design) -> None:
    """Along one direction in θ and every hyperparameter, against differences of the value."""
    leaves, structure = pytree.tree_flatten((prior, theta))
    random = torch.Generator().manual_seed(1)
    turns = [x * (torch.rand(x.shape, generator=random, dtype=x.dtype) - 0.5) for x in leaves]

    def along(t: Tensor, method: str) -> Tensor:
        moved = [leaf + t * turn for leaf, turn in zip(leaves, turns, strict=True)]
        other, weights = pytree.tree_unflatten(moved, structure)
        return regret_bound(other, weights, design, method=method).value.sum()

    start, one = (torch.full((), x, dtype=torch.float64, requires_grad=True) for x in (0, 1))
    options: dict[str, Any] = {"atol": 1e-5, "rtol": 1e-4, "raise_exception": False}
    for method in _METHODS:
        function = functools.partial(along, method=method)
        right = torch.autograd.gradcheck(function, start, **options)
        _require(right, f"the {method} bound's gradient does not match its values")
        right = method == "tight" or torch.autograd.gradgradcheck(function, start, one, **options)
        _require(right, f"the {method} bound's second derivative does not match its gradient")


def _check_against_the_learner(prior: Prior, design: Design, shape: tuple[int, ...]) -> None:
    small = (1, min(2, shape[0])) if len(shape) == 1 else (min(2, shape[0]), 1)
    played = trials.play(prior, design, small, horizons=2, count=4, steps=30)
    for method in _METHODS:
        verdict = played.judge(lambda *game, m=method: regret_bound(*game, method=m).value)
        _require(
            not verdict["violations"],
            f"the {method} bound is below the learner's regret: {verdict['closest']}",
        )
