"""A Gaussian over a whole network's move from its base. It has no kernel, and is no `Prior`."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

SAMPLE = 8


@dataclasses.dataclass(frozen=True)
class BaseTensor:
    """One of the base's tensors.

    Attributes:
        names: More than one if it is tied.
        sample: The `SAMPLE` values in its middle, by which the base is recognised.
        scale: The standard deviation of each weight's own move, or 0 if the tensor is fixed.
    """

    names: tuple[str, ...]
    shape: tuple[int, ...]
    sample: tuple[float, ...]
    scale: float = 0.0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def is_held_by(self, tensor: Tensor) -> bool:
        """Whether it has the sample's values, either of them perhaps rounded to a narrower type."""
        where = sampled(self.size)
        theirs = tensor.detach().flatten()[where.start : where.stop].cpu().double().nan_to_num()
        ours = torch.tensor(self.sample, dtype=torch.float64, device="cpu")
        return any(
            torch.equal(ours.to(dtype).double(), theirs)
            or torch.equal(theirs.to(dtype).double(), ours)
            for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16)
        )


def sampled(size: int, count: int = SAMPLE) -> range:
    """Which of a flattened tensor's values make its sample. The first may be a padding row."""
    start = max(0, size - count) // 2
    return range(start, min(size, start + count))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class NetworkPrior:
    """δ ~ N(μ, FFᵀ + diag(s²)), for the move δ of a network's N weights from their base.

    `nn.tune` makes one, and `nn.Adapted` trains a module under it. F has `rank` columns, each of
    which spans all the tensors. There is one s for each tensor.

    Attributes:
        moving: The tensors that δ covers, in the order in which `vectors` lays them end to end.
        fixed: The tensors that never moved.
        vectors: μ and then F's columns, as float32 of shape (1 + rank, N). They are mapped from
            a file, so they take memory only once they are used.
        checksum: Of `vectors`.

    Example:
        >>> base = torch.nn.Linear(20, 3)
        >>> past = [{k: x + 1 + torch.randn_like(x) for k, x in base.state_dict().items()}
        ...         for _ in range(10)]
        >>> tb.nn.tune(base, past, rank=2).prior.directions["weight"].shape
        torch.Size([2, 3, 20])
    """

    family: ClassVar[str] = "network"

    moving: tuple[BaseTensor, ...]
    fixed: tuple[BaseTensor, ...]
    vectors: Tensor
    checksum: int

    @property
    def rank(self) -> int:
        return len(self.vectors) - 1

    @property
    def mean(self) -> Mapping[str, Tensor]:
        """μ, by the tensor's name."""
        return self._by_name(self.vectors[0])

    @property
    def directions(self) -> Mapping[str, Tensor]:
        """F, by the tensor's name, of shape (rank, *the tensor's shape)."""
        return self._by_name(self.vectors[1:])

    @property
    def scales(self) -> Mapping[str, float]:
        """s, by the tensor's name."""
        return {tensor.names[0]: tensor.scale for tensor in self.moving}

    def _by_name(self, flat: Tensor) -> dict[str, Tensor]:
        ends = itertools.accumulate(tensor.size for tensor in self.moving)
        return {
            tensor.names[0]: flat[..., end - tensor.size : end].view(flat.shape[:-1] + tensor.shape)
            for tensor, end in zip(self.moving, ends, strict=True)
        }

    def __repr__(self) -> str:
        return (
            f"NetworkPrior(rank={self.rank}, weights={self.vectors.shape[1]}, "
            f"tensors={len(self.moving)}, fixed={len(self.fixed)})"
        )
