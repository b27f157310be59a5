"""Weights drawn from a prior as they are needed, with no file."""

import hashlib
import math
import numbers
from collections.abc import Sequence

import torch
from torch import Tensor

from torchbounds.io.rows import Rows
from torchbounds.numerics.tensors import broadcast_shape
from torchbounds.priors.base import Prior

_BLOCK = {"cpu": 2**17, "cuda": 2**23}  # weights drawn from one seed


class Sampler(Rows):
    """A source of θ* for `evaluate` and `tune`: independent draws from a prior.

    `shape` is (rows, n) or (rows, K, n), where a flat prior draws each of the K apart. Rows are
    drawn on the device that uses them. They depend on the seed and the kind of device, and not
    on the chunk size or the number of ranks.

    Example:
        >>> prior = tb.Gaussian(1.0)
        >>> design = tb.Design.ball(horizon=3, likelihood=tb.Linear())
        >>> mean = tb.evaluate(prior, tb.Sampler(prior, (100_000, 1)), design).mean
        >>> round(mean.item(), 1)  # E θ²/2 + ½ ln 4 = 1.193
        1.2
    """

    def __init__(
        self, prior: Prior, shape: Sequence[int], seed: int = 0, dtype: torch.dtype = torch.float32
    ) -> None:
        whole = all(isinstance(size, numbers.Integral) and size > 0 for size in shape)
        if len(shape) <= prior._event_axes or not whole:
            wanted = "(rows, n)" if prior._event_axes == 1 else "(rows, K, n)"
            raise ValueError(f"shape must be {wanted} in positive whole numbers; got {shape}")
        super().__init__(f"draws from {prior!r}", shape, dtype)
        fields = {
            name: declared.weights_shape(value)
            for name, value, declared in prior._hyperparameters()
        }
        if broadcast_shape({"a row": self.shape[1:], **fields}) != self.shape[1:]:
            raise ValueError(f"{prior!r} does not describe one row of shape {self.shape[1:]}")
        self.prior, self.seed = prior, seed

    def read(self, start: int, out: Tensor) -> None:
        self.draw(start, out, out.device)

    @torch.no_grad()
    def draw(self, start: int, out: Tensor, device: torch.device) -> None:
        """Fill `out`, wherever it is, with the rows that this device draws."""
        prior, generator = self.prior.to(device).to(self.dtype), torch.Generator(device)
        block = max(1, _BLOCK[device.type] // math.prod(self.shape[1:]))
        # Hashing keeps the blocks of nearby seeds apart.
        base = int.from_bytes(hashlib.sha256(str(self.seed).encode()).digest()[:7])
        for first in range(start - start % block, start + len(out), block):
            generator.manual_seed(base + first // block)
            draws = prior.sample((block, *self.shape[1:]), generator)
            wanted = draws[max(start - first, 0) : start + len(out) - first]
            out[max(first - start, 0) :][: len(wanted)].copy_(wanted)
