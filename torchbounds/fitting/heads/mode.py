"""The posterior of softmax weights w ~ N(0, I), for a batch of B tasks.

Inputs have r coordinates. These need only span a task's m rows, so r is at most m however wide the
embeddings are. Classes come before rows, as (B, K, m), where a softmax is fastest.
"""

import dataclasses
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from torchbounds.devices import is_time_to_look
from torchbounds.numerics.algebra import identity_like

_NEWTON_STEPS, _CONJUGATE_STEPS = 200, 500
_SETTLED = 1e-10  # Newton's decrement, as a share of the objective
_QUADRATIC = 1e-4  # Below this share, a full step is right and a line search sees only rounding.


@dataclasses.dataclass(frozen=True, eq=False)
class Labels:
    """Rows' classes. Padding has the class −1, and a task may lack the last classes."""

    numbers: Tensor  # (B, m)
    classes: Tensor  # (B,), how many each task has
    most: int

    @functools.cached_property
    def present(self) -> Tensor:
        return (self.numbers >= 0).unsqueeze(1).double()

    @functools.cached_property
    def one_hot(self) -> Tensor:
        return (self.numbers.unsqueeze(1) == self._range).double()

    @functools.cached_property
    def barrier(self) -> Tensor:
        """Added to logits, it leaves a task's missing classes no chance."""
        return (self._range >= self.classes[:, None, None]).double() * -1e30

    @property
    def _range(self) -> Tensor:
        return torch.arange(self.most, device=self.numbers.device).unsqueeze(-1)

    def take(self, tasks: Tensor) -> "Labels":
        return Labels(self.numbers[tasks], self.classes[tasks], self.most)

    def chances(self, logits: Tensor) -> Tensor:
        return (logits + self.barrier).softmax(-2) * self.present

    def residuals(self, chances: Tensor) -> Tensor:
        """one_hot − chances, where a chance near 1 cancels no digits."""
        wrong = chances * (1 - self.one_hot)
        return self.one_hot * wrong.sum(-2, keepdim=True) - wrong

    def loss(self, logits: Tensor) -> Tensor:
        """Each task's total log-loss, for logits (…, B, K, m)."""
        return -_dot((logits + self.barrier).log_softmax(-2), self.one_hot)

    def hits(self, logits: Tensor) -> Tensor:
        return ((logits + self.barrier).argmax(-2) == self.numbers).sum(-1)


def find_mode(inputs: Tensor, labels: Labels, start: Tensor | None = None) -> Tensor:
    """The w (B, K, r) that minimises ½‖w‖² + the log-loss of inputs (B, m, r).

    Its gradient in the inputs is implicit: one more solve, and nothing kept of the iterations.
    """
    with torch.no_grad():
        mode = _newton(inputs, labels, start)
    if not (inputs.requires_grad and torch.is_grad_enabled()):
        return mode
    chances = labels.chances(mode @ inputs.mT)
    downhill = labels.residuals(chances) @ inputs
    hessian = functools.partial(_hessian_times, inputs.detach(), chances.detach())
    step = downhill - downhill.detach()
    step.register_hook(lambda pull: _conjugate_gradients(hessian, pull, 1e-6))
    return mode + step


def _newton(inputs: Tensor, labels: Labels, start: Tensor | None) -> Tensor:
    def objective(w: Tensor) -> Tensor:
        return _dot(w, w) / 2 + labels.loss(w @ inputs.mT)

    w = inputs.new_zeros(len(inputs), labels.most, inputs.shape[-1])
    if start is not None:
        w = start.where((objective(start) < objective(w))[:, None, None], w)
    # Separable classes want long steps, and a row on the wrong side wants very short ones.
    powers = torch.arange(7, dtype=w.dtype, device=w.device)
    lengths = 2 ** (1 - powers * (powers + 1) / 2).unsqueeze(-1)
    for taken in range(_NEWTON_STEPS):
        logits = w @ inputs.mT
        chances = labels.chances(logits)
        downhill = labels.residuals(chances) @ inputs - w
        hessian = functools.partial(_hessian_times, inputs, chances)
        step = _conjugate_gradients(hessian, downhill, 0.03)
        values = labels.loss(logits + lengths[..., None, None] * (step @ inputs.mT))
        values += _dot(w, w) / 2 + lengths * (_dot(w, step) + lengths * _dot(step, step) / 2)
        least, best = values.min(0)
        decrement = _dot(step, downhill) / least
        w = w + lengths[best].where(decrement[:, None] > _QUADRATIC, 1.0).unsqueeze(-1) * step
        if is_time_to_look(taken, w.device) and not (decrement > _SETTLED).any():
            break
    return w


def _hessian_times(inputs: Tensor, chances: Tensor, vector: Tensor) -> Tensor:
    moved = chances * (vector @ inputs.mT)
    return vector.baddbmm(moved.addcmul_(chances, moved.sum(-2, keepdim=True), value=-1), inputs)


def _conjugate_gradients(times: Callable[[Tensor], Tensor], right: Tensor, share: float) -> Tensor:
    """Each task's solution, until its residual is this share of `right`."""
    solution, residual, direction = torch.zeros_like(right), right.clone(), right
    size = _dot(right, right)
    enough = size * share**2
    for taken in range(_CONJUGATE_STEPS):
        unfinished = size > enough
        if is_time_to_look(taken, right.device) and not unfinished.any():
            break
        image = times(direction)
        length = (size / _dot(direction, image)).where(unfinished, 0.0)[:, None, None]
        solution.addcmul_(length, direction)
        residual.addcmul_(length, image, value=-1)
        before, size = size, _dot(residual, residual)
        direction = residual.addcmul(
            (size / before).where(unfinished, 0.0)[:, None, None], direction
        )
    return solution


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum((-2, -1))


def laplace_covariances(inputs: Tensor, chances: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    """Maps new inputs to their logits' covariances (B, q, K, K) about the mode.

    It takes their coordinates (B, q, r), and their squared norms (B, q), which may hold more.
    The Hessian is one r × r block a class, less one outer product a row, so Woodbury's identity
    inverts it without forming it.
    """
    weighted = chances.unsqueeze(-1) * inputs.unsqueeze(1)  # (B, K, m, r)
    blocks = weighted.mT @ inputs.unsqueeze(1)
    roots = torch.linalg.cholesky_ex(blocks + identity_like(blocks))[0]
    coupled = torch.linalg.solve_triangular(roots, weighted.mT, upper=False)
    overlap = coupled.flatten(1, 2).mT @ coupled.flatten(1, 2)
    # What is left of the identity can be as small as its rounding.
    rest = identity_like(overlap) * (1 + 1e-13) - overlap
    across = torch.linalg.cholesky_ex(rest)[0].unsqueeze(1)
    coupled = torch.linalg.solve_triangular(across, coupled.mT, upper=False)

    def covariances(new: Tensor, squares: Tensor) -> Tensor:
        own = torch.linalg.solve_triangular(roots, new.mT.unsqueeze(1), upper=False)
        shared = (coupled @ own).permute(0, 3, 1, 2)
        beyond = (squares - new.square().sum(-1)).clamp(min=0).unsqueeze(-1)
        return shared @ shared.mT + torch.diag_embed(own.square().sum(-2).mT + beyond)

    return covariances
