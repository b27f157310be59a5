"""What the first pass shows: which checkpoints to trust, and which tensors moved or are tied."""

import collections
import dataclasses
import itertools

import torch
from torch import Tensor

from torchbounds.nn.finetunes.matching import NARROW, Layer, Matched, require_two
from torchbounds.nn.finetunes.passes import Sums

_ROUNDING = torch.finfo(torch.bfloat16).eps / 2  # relative, in the coarsest float type
_FARTHEST = 10.0  # times the median move


@dataclasses.dataclass(frozen=True)
class Screened:
    """Numbers of checkpoints and of layers. Each group in `moving` is one tensor, tied or not."""

    kept: list[int]
    moving: list[list[int]]
    skipped: list[tuple[str, str]]


def screen(matched: Matched, layers: list[Layer], sums: Sums) -> Screened:
    """`layers` are those of `matched` that were read."""
    names = matched.checkpoints
    is_same = sums.checksums == sums.checksums[:, -1:]
    is_finite = sums.grams.diagonal(dim1=1, dim2=2).isfinite()
    # A mask of −∞ is harmless as long as it never changes.
    for at in (~is_finite[:, -1] & ~is_same.all(1)).nonzero()[:, 0].tolist():
        raise ValueError(f"{layers[at].base.name} has NaN or infinite values")
    grams = sums.grams.nan_to_num(0, 0, 0)
    reasons: dict[int, str] = {}
    for at, checkpoint in (~is_finite & ~is_same).nonzero().tolist():
        reasons.setdefault(checkpoint, f"has NaN or infinite values in {layers[at].name!r}")

    def kept() -> list[int]:
        return [at for at in range(len(names)) if at not in reasons]

    total = grams.sum(0)
    moves = total.diagonal()[:-1].sqrt()
    reasons |= {at: "is the base itself" for at in kept() if moves[at] == 0}
    for at, original in _duplicates(layers, total, kept()).items():
        reasons[at] = f"is a duplicate of {names[original]}"
    if len(kept()) > 2:
        ratios = (moves / moves[kept()].median()).tolist()
        for at in (at for at in kept() if ratios[at] > _FARTHEST):
            reasons[at] = f"is {ratios[at]:.0f} times as far as most, as if from another base"
    skipped = [*matched.skipped, *((names[at], reasons[at]) for at in sorted(reasons))]
    require_two(len(kept()), skipped)
    return Screened(kept(), _moving(layers, grams, sums.checksums, kept()), skipped)


def _duplicates(layers: list[Layer], gram: Tensor, among: list[int]) -> dict[int, int]:
    """Each checkpoint that is an earlier one again, perhaps rounded to a narrower type."""
    squares = gram.diagonal()[among]
    distances = squares[:, None] + squares - 2 * gram[among][:, among]
    is_equal = distances <= 1e-12 * squares
    samples = [_joined_samples(layers, at) for at in among]
    rows_by_sample = collections.defaultdict(list)
    for row, sample in enumerate(samples):
        rows_by_sample[sample.numpy().tobytes()].append(row)
    for (row, sample), dtype in itertools.product(enumerate(samples), NARROW):
        for other in rows_by_sample.get(sample.to(dtype).double().numpy().tobytes(), ()):
            # Where few weights move, different checkpoints have equal samples too.
            if not torch.equal(sample, samples[other]) and distances[row, other] < squares[row] / 2:
                is_equal[row, other] = is_equal[other, row] = True
    pairs = is_equal.tril(-1).nonzero().flip(0).tolist()
    return {among[later]: among[earlier] for later, earlier in pairs}


def _joined_samples(layers: list[Layer], checkpoint: int) -> Tensor:
    versions = (layer.versions[checkpoint] for layer in layers)
    return torch.cat([version.sample for version in versions if version]).double()


def _moving(
    layers: list[Layer], grams: Tensor, checksums: Tensor, kept: list[int]
) -> list[list[int]]:
    groups = collections.defaultdict(list)
    for at, layer in enumerate(layers):
        moves, bits = grams[at].diagonal()[kept], checksums[at, [*kept, -1]].tolist()
        # Where only the base was rounded, every checkpoint shows one and the same tiny move.
        is_rounding = len(set(bits[:-1])) == 1 and moves[0] <= _ROUNDING**2 * grams[at, -1, -1]
        if moves.any() and not is_rounding:
            overlaps = grams[at, kept, -1].float().tolist()  # which, unlike bits, depend on order
            groups[layer.base.shape, *bits, *overlaps].append(at)
    if not groups:
        raise ValueError("no tensor differs from the base's by more than rounding")
    return list(groups.values())
