"""What the first pass shows: which checkpoints to trust, and which tensors moved or are tied."""

import collections
import dataclasses

import torch
from torch import Tensor

from torchbounds.io.names import listed
from torchbounds.nn.finetunes.matching import Layer, Matched, require_two
from torchbounds.nn.finetunes.passes import Sums

_ROUNDING = torch.finfo(torch.bfloat16).eps / 2  # relative, in the coarsest float type
_LEAST_OF_THE_BASE = 0.25  # A fine-tune keeps about 1 of the base's matrices, and a stranger 0.
_SURE = 5.0  # standard errors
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

    strangers = [at for at in _without_the_base(matched, layers, grams) if at not in reasons]
    if 2 * len(strangers) > len(kept()):
        raise ValueError(
            f"{listed([names[at] for at in strangers], 4)} came from another base: their matrices "
            "keep nothing of this one's. Give the network that they were fine-tuned from"
        )
    reasons |= dict.fromkeys(strangers, "came from another base: it keeps nothing of this one")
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


def _without_the_base(matched: Matched, layers: list[Layer], grams: Tensor) -> list[int]:
    """The checkpoints whose matrices, regressed on the base's, have a slope near 0."""
    sizes = torch.tensor([x.size * (len(x.base.shape) > 1) for x in layers], dtype=torch.float64)
    squares = grams.diagonal(dim1=1, dim2=2)
    shares = sizes / max(1, sum(x.size for x in matched.layers if len(x.base.shape) > 1))
    weights = (shares / squares[:, -1]).nan_to_num(0, 0)
    lost = -weights @ grams[:, :-1, -1]
    variance = (weights**2 * squares[:, -1] / sizes.clamp(min=1)) @ squares[:, :-1]
    is_stranger = (lost > 1 - _LEAST_OF_THE_BASE) & (lost > _SURE * variance.sqrt())
    return is_stranger.nonzero()[:, 0].tolist()


def _duplicates(layers: list[Layer], gram: Tensor, among: list[int]) -> dict[int, int]:
    """Each checkpoint that is an earlier one again, perhaps in another float type."""
    squares = gram.diagonal()[among]
    distances = squares[:, None] + squares - 2 * gram[among][:, among]
    largest = max(layers, key=lambda layer: layer.size)
    steps = torch.tensor(
        [torch.finfo((largest.versions[at] or largest.base).dtype).eps for at in among]
    )
    rounding = (steps[:, None] - steps) ** 2 * (gram[-1, -1] + squares) / 2
    allowed = torch.minimum(rounding, squares / 10) + 1e-12 * squares
    pairs = (distances <= allowed).tril(-1).nonzero().flip(0).tolist()
    return {among[later]: among[earlier] for later, earlier in pairs}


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
