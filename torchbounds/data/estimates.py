"""Tasks known only by their coefficients and the errors of those."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.distributions import constraints

from torchbounds.inference.summaries import Summaries
from torchbounds.io.pairing import with_columns_of, with_rows_of
from torchbounds.numerics.algebra import cholesky, times
from torchbounds.numerics.tensors import checked

MAX_WEIGHTS = 256
MAX_FEATURES = 4096  # of a few-shot head, which is solved in the space of its rows
_MAX_ENTRIES = 2**30  # in one matrix a task: 8 GiB


def refuse_oversize(tasks: int, weights: int, detail: str = "") -> None:
    if weights > MAX_WEIGHTS:
        raise ValueError(f"the model has {weights:,} weights{detail}; the limit is {MAX_WEIGHTS}")
    if tasks * weights**2 > _MAX_ENTRIES:
        raise ValueError(
            f"{tasks:,} tasks of {weights} weights are too many: the limit on tasks × weights² is "
            f"{_MAX_ENTRIES:,}. Use fewer features, or a sample of the tasks"
        )


def feature_names(given: Sequence[str] | None, count: int) -> list[str]:
    if count > MAX_FEATURES:
        raise ValueError(
            f"got {count:,} features; the limit is {MAX_WEIGHTS} weights, or {MAX_FEATURES:,} "
            "features for few-shot heads"
        )
    names = [f"x{i + 1}" for i in range(count)] if given is None else list(map(str, given))
    if len(set(names)) != count or len(names) != count:
        raise ValueError(f"features must hold {count} distinct names; got {given!r:.200}")
    return names


def aligned(coefficients: Any, errors: Any, covariances: Any) -> tuple[list[Any], list[Any]]:
    """The names that pandas gives the coefficients, and all three arguments in their order."""
    rows = coefficients if isinstance(coefficients, list | tuple) else [coefficients]
    if not rows or not isinstance(rows[0], pd.DataFrame | pd.Series):
        return [], [coefficients, errors, covariances]
    names = list(rows[0].keys())

    def ordered(values: Any, name: str) -> Any:
        if not isinstance(values, list | tuple):
            return with_columns_of(names, with_rows_of(coefficients, values, name), name)
        parts = [with_columns_of(names, part, f"{name}[{at}]") for at, part in enumerate(values)]
        return [
            with_columns_of(names, part.T, name).T if isinstance(part, pd.DataFrame) else part
            for part in parts
        ]

    given = {"coefficients": coefficients, "standard_errors": errors, "covariances": covariances}
    return names, [ordered(values, name) for name, values in given.items()]


@dataclass(frozen=True, eq=False)
class Estimates:
    values: np.ndarray  # (tasks, n)
    roots: np.ndarray  # (tasks, n, n), the lower Cholesky factors of their covariances

    @classmethod
    def checked(cls, coefficients: Any, standard_errors: Any, covariances: Any) -> Self:
        if (standard_errors is None) == (covariances is None):
            raise ValueError("give either standard_errors or covariances")
        values = _tensor(coefficients, "coefficients", constraints.real)
        if values.ndim != 2 or not values.numel():
            raise ValueError(f"coefficients must be (tasks, n); got shape {tuple(values.shape)}")
        refuse_oversize(*values.shape)
        if covariances is None:
            errors = _tensor(standard_errors, "standard_errors", constraints.positive)
            _require_shape(errors, "standard_errors", values.shape)
            return cls(values.numpy(), torch.diag_embed(errors).numpy())
        matrices = _tensor(covariances, "covariances", constraints.real)
        _require_shape(matrices, "covariances", (*values.shape, values.shape[1]))
        roots, half_log_det = cholesky(matrices)
        widths = matrices.diagonal(dim1=1, dim2=2).sqrt()
        skewed = (matrices - matrices.mT).abs() > 1e-5 * widths[:, None] * widths[..., None]
        if (bad := half_log_det.isinf() | skewed.flatten(1).any(1)).any():
            raise ValueError(
                f"covariances[{int(bad.nonzero()[0])}] is not symmetric and positive definite"
            )
        return cls(values.numpy(), roots.numpy())

    def reordered(self, order: Sequence[int]) -> Self:
        roots = self.roots[:, order]
        return type(self)(self.values[:, order], np.linalg.cholesky(roots @ roots.swapaxes(1, 2)))

    def typical(self) -> np.ndarray:
        """The root mean square of each coefficient, its error included."""
        return np.sqrt((self.values**2 + (self.roots**2).sum(-1)).mean(0))

    def summaries(self, tasks: np.ndarray, scale: np.ndarray, device: torch.device) -> Summaries:
        """Whitened, an estimate is n rows of a linear model with noise 1."""
        roots = torch.tensor(self.roots[tasks], device=device)
        both = torch.tensor(np.diag(1 / scale), device=device)
        root = torch.linalg.solve_triangular(roots, both, upper=False)
        target = times(root, torch.tensor(self.values[tasks] * scale, device=device))
        zeros = root.new_zeros(len(tasks))
        return Summaries(root, target, zeros, zeros + len(scale))

    def log_volumes(self) -> np.ndarray:
        """What whitening takes off each task's log-loss."""
        return np.log(self.roots.diagonal(axis1=1, axis2=2)).sum(-1)


def _tensor(values: Any, name: str, constraint: constraints.Constraint) -> Tensor:
    return checked(values, name, constraint).detach().cpu().double()


def _require_shape(values: Tensor, name: str, shape: Sequence[int]) -> None:
    if tuple(values.shape) != tuple(shape):
        raise ValueError(f"{name} must have shape {tuple(shape)}; got {tuple(values.shape)}")
