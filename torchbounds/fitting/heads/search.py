"""Tuning the head's prior by the log-loss of each episode's later rows, given its first."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints

from torchbounds.fitting.heads.mode import find_mode, laplace_covariances
from torchbounds.fitting.heads.scatter import LOG_SHRINKAGES
from torchbounds.fitting.heads.validation import Validation
from torchbounds.fitting.results import CLEAR
from torchbounds.inference.online.observations import class_log_probs
from torchbounds.numerics.algebra import diagonal
from torchbounds.optimize.lbfgs import Box, Function, Point
from torchbounds.optimize.search import minimize
from torchbounds.priors import Prior, hyperparameter

_LEAST_GAIN = 0.01  # the share of a log-loss that is worth having
_LEVEL = 0.01  # nats a row, added so that relative tolerances suit a loss near 0
_TOLERANCE = 5e-4
_MOST_ENTRIES = 2**22
_SPACING = LOG_SHRINKAGES[1] - LOG_SHRINKAGES[0]
# The coordinates are the logarithms of the four fields of `Blend`.
_LOW = np.log([1e-2, 1e-2, 10 ** LOG_SHRINKAGES[0], 1e-3])
_HIGH = np.log([1e6, 1e1, 10 ** (LOG_SHRINKAGES[-2] + _SPACING), 1e2])
_START = np.log([10.0, 0.5, 0.3, 0.3])
_FIELDS = {"isotropic": 2, "whitened": 3, "shaped": 4}  # how many of them each form has


class Blend(Prior, listed=False):
    """Σ = scale² (A + between · A B A), with each term in units of its mean on a row.

    A shrinkage between those of `LOG_SHRINKAGES` mixes their candidates. Without one, Σ is
    isotropic. Without `between`, it is isotropic once the features are whitened by A. This is only
    ever searched over, so it has no bounds.
    """

    scale: Tensor = hyperparameter(constraints.positive)
    intercept: Tensor = hyperparameter(constraints.positive)  # its deviation, over the scale
    shrinkage: Tensor | None = hyperparameter(constraints.positive, default=None)
    between: Tensor | None = hyperparameter(constraints.positive, default=None)

    @classmethod
    def at(cls, x: Tensor, form: str) -> Self:
        return cls(*x.exp()[: _FIELDS[form]])

    def variances(self) -> tuple[Tensor, Tensor]:
        """The weight (2, shrinkages) of each candidate, and the intercept's variance."""
        steps = torch.arange(len(LOG_SHRINKAGES), dtype=torch.float64)
        if self.shrinkage is None:
            shares = torch.stack([steps == steps[-1], steps < 0])
        else:
            place = (self.shrinkage.log10() - LOG_SHRINKAGES[0]) / _SPACING
            near = (-3 * (steps - place).square()).softmax(0)
            shares = torch.stack([near, near * (0 if self.between is None else self.between)])
        return self.scale.square() * shares, (self.scale * self.intercept).square()


class Heads:
    """Maps a blend to the logits of the asked rows. Each solve starts from the last."""

    def __init__(self, episodes: Validation) -> None:
        self.episodes, self.last = episodes, torch.zeros_like(episodes.given.one_hot)

    def __call__(self, blend: Blend) -> Tensor:
        _, mode, asked = self.solve(blend)
        return mode @ asked.mT

    def solve(self, blend: Blend) -> tuple[Tensor, Tensor, Tensor]:
        """The given rows, the mode and the asked rows, in coordinates where w is N(0, I)."""
        kernels, given = self.episodes.kernels, self.episodes.given
        weights, intercept = (part.to(kernels.device) for part in blend.variances())
        kernel = (weights.flatten() @ kernels.flatten(0, 1).flatten(1)).view(kernels.shape[2:])
        gram, cross = (kernel + intercept).tensor_split([kernel.shape[-1]], 1)
        # More rows than features make the Gram matrix singular.
        jitter = 1e-9 * diagonal(gram).detach().amax(-1, keepdim=True).expand(gram.shape[:-1])
        inputs = torch.linalg.cholesky_ex((gram + gram.mT) / 2 + jitter.diag_embed())[0]
        scale = blend.scale.item()
        mode = find_mode(inputs, given, self.last @ inputs.detach() / scale**2)
        with torch.no_grad():
            self.last = torch.linalg.solve_triangular(inputs, mode, upper=False, left=False)
            self.last *= scale**2
        return inputs, mode, torch.linalg.solve_triangular(inputs, cross.mT, upper=False).mT


def select_temperature(episodes: Validation, blend: Blend) -> float:
    """The highest temperature of Laplace's posterior, up to 1, that predicts about as well as any.

    Embeddings are mostly separable. The mode is then far inside the posterior's bulk, and the
    untempered average would be hardly better than a guess.
    """
    (rows, given), classes = episodes.kernels.shape[-2:], episodes.given.most
    count = max(1, _MOST_ENTRIES // (classes * rows * given))
    episodes = episodes.take(np.arange(min(count, len(episodes))))
    inputs, mode, asked = Heads(episodes).solve(blend)
    weights, intercept = (part.to(inputs.device) for part in blend.variances())
    spread = laplace_covariances(inputs, episodes.given.chances(mode @ inputs.mT))
    covariance = spread(asked, torch.tensordot(weights, episodes.own) + intercept)
    logits, temperatures = (mode @ asked.mT + episodes.given.barrier).mT, 0.5 ** np.arange(48)
    each = [episodes.asked.loss(class_log_probs(logits, t * covariance).mT) for t in temperatures]
    losses = torch.stack(each).sum(-1).cpu().numpy()
    return float(temperatures[np.argmax(losses <= (1 + _LEAST_GAIN) * losses.min())])


def centroid_logits(episodes: Validation, blend: Blend) -> Tensor:
    """−(scale²/2) ‖x − centroid‖², less what all classes share."""
    kernel, members = episodes.kernels[0, -1], episodes.given.one_hot
    members = members / members.sum(-1, keepdim=True).clamp(min=1)
    own, cross = (members @ kernel.mT).tensor_split([kernel.shape[-1]], -1)
    return blend.scale.to(kernel.device).square() * (cross - (own * members).sum(-1, True) / 2)


class Score(NamedTuple):
    """Each episode's totals over its asked rows."""

    loss: np.ndarray
    hits: np.ndarray
    rows: np.ndarray

    @classmethod
    def of(cls, episodes: Validation, logits: Tensor) -> Self:
        totals = episodes.asked.loss(logits.detach()), episodes.asked.hits(logits)
        return cls(totals[0].cpu().numpy(), totals[1].cpu().numpy(), episodes.counts)

    @property
    def log_loss(self) -> float:
        return float(self.loss.sum() / self.rows.sum())

    @property
    def accuracy(self) -> float:
        return float(self.hits.sum() / self.rows.sum())

    def above(self, other: "Score") -> tuple[float, float]:
        """The difference in log-loss a row, and its standard error over episodes."""
        difference = self.log_loss - other.log_loss
        spread = (self.loss - other.loss - difference * self.rows).std(ddof=1)
        return difference, float(spread * math.sqrt(len(self.rows)) / self.rows.sum())


class Tuned(NamedTuple):
    blend: Blend
    score: Score
    steps: int
    converged: bool


@dataclasses.dataclass(frozen=True)
class Tuner:
    """`remembered` wraps an objective, as `SearchCheckpoint.remembered` does."""

    episodes: Validation
    max_steps: int = 1000
    on_step: Callable[[float, Blend], None] = lambda loss, blend: None
    remembered: Callable[[Function, str], Function] = lambda function, stage: function

    def both(self) -> tuple[Tuned, Tuned]:
        """The best isotropic prior, and the best of any shape."""
        heads = Heads(self.episodes)
        return self._tune(heads, "isotropic"), self._tune(heads, "shaped")

    def whitened(self) -> Tuned:
        return self._tune(Heads(self.episodes), "whitened")

    def centroids(self) -> Tuned:
        return self._tune(lambda blend: centroid_logits(self.episodes, blend), "isotropic")

    def _tune(self, logits: Callable[[Blend], Tensor], form: str) -> Tuned:
        episodes, rows = self.episodes, self.episodes.counts.sum()

        @torch.enable_grad()
        def objective(x: np.ndarray) -> Point:
            free = torch.tensor(x, requires_grad=True)
            loss = episodes.asked.loss(logits(Blend.at(free, form))).sum() / rows
            # The logarithm keeps the steps long where the loss falls towards 0.
            value = 1 + (loss / _LEVEL).log1p()
            (gradient,) = torch.autograd.grad(value, free)
            return Point(x, value.item(), gradient.numpy(), {"objective": loss.item()})

        def on_step(point: Point) -> None:
            self.on_step(point.parts["objective"], Blend.at(torch.tensor(point.x), form))

        function = self.remembered(objective, form)
        box = Box(_LOW, _HIGH, np.array([1.0, 1.0, 4.0, 1.0]), noise=1e-5)
        on_step(start := function(_START))
        search = minimize(
            function,
            start,
            box,
            tolerance=_TOLERANCE,
            relative=True,
            max_steps=self.max_steps,
            on_step=on_step,
        )
        blend = Blend.at(torch.tensor(search.point.x), form)
        return Tuned(blend, Score.of(episodes, logits(blend)), search.steps, not search.exhausted)


def chosen(isotropic: Tuned, shaped: Tuned) -> Tuned:
    """The shaped prior only if it is clearly better."""
    gain, error = isotropic.score.above(shaped.score)
    return (
        shaped if gain > max(CLEAR * error, _LEAST_GAIN * isotropic.score.log_loss) else isotropic
    )
