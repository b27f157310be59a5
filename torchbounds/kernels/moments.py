"""A few weighted points that stand for many values, in the sum of any smooth function of them."""

import contextlib
import math

import torch
from torch import Tensor

from torchbounds.kernels import dispatch, self_check
from torchbounds.kernels.fusion import fused
from torchbounds.kernels.tables import OCTAVES, TERMS, Interpolant, basis, origin_below, unit_points
from torchbounds.numerics import records
from torchbounds.numerics.primitives import LookupTable, column_index, surrogate
from torchbounds.numerics.tensors import centered, is_plain_memory, widened

_FEWEST_COUNTED = 2**22  # weights. Fewer are quicker to add one by one than the bins are to read.
_COUNTING_ERROR = 1e-7  # relative, in the sum of a function that grows no faster than x²
_CONDENSED_BITS = 3
_CHECKED = 256  # rows and columns


class PanelMoments:
    """Weighted powers of each value's position in its panel, which stand for all of the values.

    Σ share f(x) = Σ weight f(point) then holds for every f that a table could hold, at once.

    Attributes:
        rounding: The relative error in such a sum, apart from that of interpolating f.
    """

    def __init__(
        self, origin: float | Tensor, bits: int, device: torch.device, columns: int = 1
    ) -> None:
        if not isinstance(origin, Tensor):
            origin = torch.full((1,), origin, dtype=torch.float64, device=device)
        self.origin, self.bits, self.rounding = origin_below(origin), bits, 0.0
        self.sums = torch.zeros(TERMS, OCTAVES << bits, columns, dtype=torch.float64, device=device)
        self._counted: Tensor | None = None  # fine bins, which `points` adds to the sums

    def add(self, x: Tensor, loc: Tensor | None, shares: Tensor) -> None:
        """Count |x − loc| of shape (rows, n), with shares of shape (rows, 1)."""
        if self._can_count(x, loc, shares):
            with contextlib.suppress(dispatch.CannotCompile), dispatch.compiling("cuda"):
                count = dispatch.load("cuda", "bins").count
                few = x[:_CHECKED, :_CHECKED], loc if loc is None else loc[..., :_CHECKED]
                kind = "bins", x.dtype, loc is None
                self_check.written_by_hand(kind, lambda *a: count(*a).sum(1), _count_and_sum, *few)
                bins = count(x, loc) * shares[0]
                self._counted = bins if self._counted is None else self._counted + bins
                self.rounding = _COUNTING_ERROR
                return
        self._add_each(x, loc, shares)

    def _can_count(self, x: Tensor, loc: Tensor | None, shares: Tensor) -> bool:
        """On a GPU, one whole-number addition a weight is far quicker than eight in float64."""
        alike = self.sums.shape[2] == 1 and (len(shares) == 1 or shares.stride(0) == 0)
        many = x.dtype != torch.float64 and x.numel() >= _FEWEST_COUNTED
        plain = loc is None or is_plain_memory(loc)
        return alike and many and plain and dispatch.backend_for(x) == "cuda"

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _add_each(self, x: Tensor, loc: Tensor | None, shares: Tensor) -> None:
        """The moments are the gradient of a table's sum in its coefficients."""
        blank = torch.zeros_like(self.sums, requires_grad=True)
        table = Interpolant(
            LookupTable(blank), self.origin.clone().view((1,) * x.ndim), self.bits, 1
        )
        arguments = table, self.sums.shape[2] > 1, x.detach(), loc, records.Count(x.shape[-1])
        total = fused(_table_sum, *arguments, like=x, wide=True)
        self.sums += torch.autograd.grad(total, blank, shares.expand(total.shape))[0]

    def points(self, only_occupied: bool = True) -> tuple[Tensor, Tensor]:
        """Points (m,) and weights (m, columns), which are NaN if a value was out of range.

        Finding the occupied panels is a read from the device.
        """
        if self._counted is not None:
            mass, total = self._counted[:, self._counted[0] > 0, None]
            self._counted = None
            self._add_each(total / mass, None, mass)
        device = self.sums.device
        panels = self.sums[0].any(-1) if only_occupied else slice(None)
        points = widened(torch.from_numpy(unit_points(self.bits, OCTAVES)), device) * self.origin
        weights = widened(torch.from_numpy(basis()[1]), device).T @ self.sums[:, panels].flatten(1)
        return points[:, panels].flatten(), weights.view(-1, self.sums.shape[2])


def _count_and_sum(x: Tensor, loc: Tensor | None) -> list[Tensor]:
    return [torch.tensor(x.numel()), centered(x, loc).abs().sum()]


def _table_sum(
    table: Interpolant, by_column: bool, x: Tensor, loc: Tensor | None, n: int
) -> Tensor:
    offset = centered(x, loc)
    panel, position = table.locate(offset.abs())
    entry = panel * n + column_index(offset) if by_column else panel
    total = table.at(entry, position, 0).sum(-1, keepdim=True)
    return surrogate(torch.zeros_like(total), total)  # The value itself is never computed.


def condense(
    x: Tensor, shares: Tensor | None = None, only_occupied: bool = True
) -> tuple[Tensor, Tensor]:
    """Points and weights with Σ weight f(point) = Σ share f(x), for x ≥ 0 of shape (rows, 1).

    This holds to about 1e-11 for every f that is analytic off the negative axis, at once. The
    weights are NaN if x spans too many octaves, or is not all numbers.
    """
    smallest = torch.where(x > 0, x, math.inf).amin(0).nan_to_num(posinf=1.0)
    moments = PanelMoments(smallest, _CONDENSED_BITS, x.device)
    moments.add(x, None, x.new_ones(1, 1) if shares is None else shares.reshape(-1, 1))
    points, weights = moments.points(only_occupied)
    return points, weights[:, 0]
