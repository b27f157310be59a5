"""Linear tasks with many weights of which few vary, as under a factor with many levels.

With r of D weights varying, Woodbury's identity takes O(D² r) a task in place of O(D³).
"""

from typing import NamedTuple, Self

from torch import Tensor

from torchbounds.inference.summaries import Summaries
from torchbounds.numerics.algebra import identity_like, inverse_root

_FEWEST_WEIGHTS = 16  # With fewer, nothing is gained.
_NO_SPREAD = 2e-8  # relative to the noise. A stored prior keeps half this in every direction.


def varying_columns(factors: Tensor, noise: float) -> Tensor | None:
    """The columns in which factors (…, rows, D) have any spread, or None unless those are few."""
    size = factors.shape[-1]
    if size < _FEWEST_WEIGHTS:
        return None
    columns = (factors.detach().abs().flatten(0, -2).amax(0) > _NO_SPREAD * noise).nonzero()[:, 0]
    return columns if 0 < 2 * len(columns) <= size else None


class Woodbury(NamedTuple):
    """For V = I + X L Lᵀ Xᵀ, with X the inputs at noise 1: XᵀV⁻¹X = XᵀX − explained explainedᵀ."""

    explained: Tensor  # (B, D, r)
    posterior_factor: Tensor  # (B, D, r), a root of the posterior covariance
    half_log_det: Tensor  # (B,), of V

    @classmethod
    def of(cls, data: Summaries, factor: Tensor) -> Self:
        """`factor` is L, of shape (D, r) and in units of the noise."""
        signal = data.root @ factor
        seen = signal.mT @ signal
        root, half_log_det = inverse_root(seen + identity_like(seen))
        return cls((root @ signal.mT @ data.root).mT, factor @ root.mT, half_log_det)

    def total_information(self, data: Summaries) -> Tensor:
        """Σ over tasks of XᵀV⁻¹X."""
        explained = self.explained.mT.flatten(0, 1)
        return data.gram() - explained.T @ explained
