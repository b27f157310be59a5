"""Nodes and weights for the mean of a function of a standard normal vector."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_FINEST_GAUSS_HERMITE = 40  # nodes on one axis
_EVEN_REACH = 14.0  # standard deviations that an evenly spaced rule covers on each side
_MOST_SPHERES = 4


class Rule(NamedTuple):
    """E f(z) ≈ Σ exp(log_weights) f(nodes), for z ~ N(0, I)."""

    nodes: Tensor  # (N, axes)
    log_weights: Tensor  # (N,)

    def to(self, device: torch.device) -> "Rule":
        return Rule(self.nodes.to(device), self.log_weights.to(device))


def random_rotations(count: int, axes: int, seed: int) -> Tensor:
    """The same random orthogonal matrices (count, axes, axes) every time."""
    normal = np.random.default_rng([seed, axes]).normal(size=(count, axes, axes))
    orthogonal, triangle = np.linalg.qr(normal)
    return torch.from_numpy(orthogonal * np.sign(triangle.diagonal(axis1=1, axis2=2))[:, None])


@functools.lru_cache(64)
def grid(axes: int, count: int) -> Rule:
    """Gauss–Hermite's rule on each axis. A very fine rule is evenly spaced instead."""
    if count <= _FINEST_GAUSS_HERMITE:
        points, weights = np.polynomial.hermite_e.hermegauss(count)
    else:
        points = np.linspace(-_EVEN_REACH, _EVEN_REACH, count)
        weights = np.exp(-(points**2) / 2)
    picks = np.indices((count,) * axes).reshape(axes, count**axes).T
    log_weights = np.log(weights / weights.sum())[picks].sum(1)
    with torch.inference_mode(False):
        return Rule(torch.from_numpy(points[picks]), torch.from_numpy(log_weights))


@functools.lru_cache(64)
def shells(axes: int, count: int) -> Rule:
    """About `count` nodes on a few spheres, whose radii are Gauss's rule for ‖z‖.

    On each sphere they are both ends of the axes of some random frames.
    """
    spheres = int(np.clip(count // (2 * axes), 2, _MOST_SPHERES))
    frames = max(1, count // (2 * axes * spheres))
    # ‖z‖²/2 is Gamma(axes/2), whose rule comes from the Laguerre polynomials' recurrence.
    order = np.arange(spheres)
    below = np.sqrt(order[1:] * (order[1:] + axes / 2 - 1))
    half_squares, vectors = np.linalg.eigh(np.diag(2 * order + axes / 2) + np.diag(below, -1))
    ends = random_rotations(spheres * frames, axes, count).numpy().reshape(spheres, -1, axes)
    nodes = np.sqrt(2 * half_squares)[:, None, None] * np.concatenate([ends, -ends], 1)
    log_weights = np.log(vectors[0] ** 2 / nodes.shape[1]).repeat(nodes.shape[1])
    with torch.inference_mode(False):
        return Rule(torch.from_numpy(nodes.reshape(-1, axes)), torch.from_numpy(log_weights))
