"""The two passes over the checkpoints. Each holds one piece of every checkpoint at a time."""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from torchbounds import runs
from torchbounds.engine.ranks import Ranks
from torchbounds.io.lora import Product
from torchbounds.io.npy_writer import NpyWriter
from torchbounds.io.rows import Rows
from torchbounds.nn.finetunes.matching import Layer
from torchbounds.runs import network_file
from torchbounds.runs.folder import Run
from torchbounds.runs.network_file import SEGMENT

# Values in a piece, over all checkpoints: what a processor's cache holds, or what fills a GPU.
_PIECE = {"cpu": 2**21, "cuda": 2**26}
_LEAST_WIDTH = 2**14  # Below this, opening a file costs more than reading from it.
_BYTES_A_VALUE = 32  # on the host and the device, as read and in float64
_STAGES = 32  # how often the ranks meet in a pass
_LEAST_STAGE = 8  # segments, so that 8 ranks all have work
_SECONDS_BETWEEN_SAVES = 5.0


@dataclasses.dataclass(frozen=True)
class Sums:
    """All that the first pass keeps. In both, the base comes after the K checkpoints.

    Attributes:
        grams: (layers, K + 1, K + 1), in float64. The inner products of the moves and the base.
        checksums: (layers, K + 1). The sums of the values' bits, modulo 2⁶⁴.
    """

    grams: Tensor
    checksums: Tensor


@dataclasses.dataclass(frozen=True)
class Passes:
    """`say` is told how far a pass has got."""

    device: torch.device
    memory: float
    ranks: Ranks
    say: Callable[[str], None]

    def measure(self, layers: Sequence[Layer], folder: Run | None) -> Sums:
        """The first pass. With a folder it keeps what it has done, and takes up from there."""
        stages, stamps = _stages(layers), _stamps(layers)
        sums, done = self._resumed(layers, folder, stamps)
        due = time.monotonic() + _SECONDS_BETWEEN_SAVES
        for number, stage in enumerate(stages[done:], done + 1):
            self.say(f"reading the checkpoints: {(number - 1) / len(stages):.0%}")
            span = slice(stage[0][0], stage[-1][0] + 1)
            grams = torch.zeros_like(sums.grams[span], device=self.device)
            checksums = torch.zeros_like(sums.checksums[span], device=self.device)
            precise = grams.new_empty(0)
            for index, _, values in self._pieces(layers, stage):
                checksums[index - span.start] += _checksums(values)
                moves = precise.resize_(values.shape).copy_(_moves(layers[index], values))
                grams[index - span.start].addmm_(moves, moves.T)
            sums.grams[span] += self.ranks.sum(grams).cpu()
            sums.checksums[span] += self.ranks.sum(checksums).cpu()
            is_due = number == len(stages) or time.monotonic() > due
            if folder and self.ranks.leads and is_due:
                began = time.monotonic()
                progress = runs.documents.PassProgress(stages=number, stamps=stamps)
                folder.save_checkpoint(vars(sums), progress)
                due = began + max(_SECONDS_BETWEEN_SAVES, 20 * (time.monotonic() - began))
        return sums

    def combine(
        self, layers: Sequence[Layer], combinations: Tensor, path: Path, expected: Tensor
    ) -> int:
        """The second pass: write these combinations of the moves, and give the file's checksum.

        The file appears only if what was read has the `expected` checksums.
        """
        ranks, writer, stages = self.ranks, NpyWriter(path), _stages(layers)
        starts = np.cumsum([0, *(layer.size for layer in layers)]).tolist()
        checksums, combinations = self._no_checksums(layers), combinations.to(self.device)
        crcs, shape = network_file.Checksum(), (len(combinations), starts[-1])
        ranks.from_leader(writer.begin)

        def write(index: int, start: int, row: int, values: Tensor) -> None:
            writer.write(row * shape[1] + starts[index] + start, values)
            crcs.add(row * shape[1] + starts[index], start, values.numpy())

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            for number, stage in enumerate(stages):
                self.say(f"writing the prior: {number / len(stages):.0%}")
                for index, start, values in self._pieces(layers, stage):
                    checksums[index] += _checksums(values)
                    moves = _moves(layers[index], values)[:-1, : layers[index].size - start]
                    rows = (combinations.to(moves.dtype) @ moves).float().cpu()
                    list(pool.map(functools.partial(write, index, start), range(shape[0]), rows))
                ranks.gather(None)  # so that no rank waits long enough to give up
        if ranks.size > 1:
            writer.sync()
        for at, which in (ranks.sum(checksums).cpu() != expected).nonzero().tolist():
            changed = [*layers[at].versions, layers[at].base][which] or layers[at].base
            raise ValueError(f"{changed.name} changed while it was being read")
        ranks.from_leader(lambda: writer.seal(shape, np.dtype(np.float32)))
        ranks.from_leader(writer.publish)
        return sum(ranks.gather(crcs.total()))

    def _resumed(
        self, layers: Sequence[Layer], folder: Run | None, stamps: list[int] | None
    ) -> tuple[Sums, int]:
        """What an earlier attempt summed, and over how many stages."""
        count = len(layers[0].versions) + 1
        shapes = {"grams": (len(layers), count, count), "checksums": (len(layers), count)}

        def fit(tensors: dict[str, Tensor], _: object) -> bool:
            return {name: tensor.shape for name, tensor in tensors.items()} == shapes

        checksums, kind = self._no_checksums(layers), runs.documents.PassProgress
        if folder is not None:
            tensors, progress = self.ranks.from_leader(lambda: folder.load_checkpoint(kind, fit))
        if folder is None or progress is None:
            return Sums(torch.zeros(shapes["grams"], dtype=torch.float64), checksums.cpu()), 0
        if self.ranks.from_leader(lambda: stamps is None or stamps != progress.stamps):
            for stage in _stages(layers)[: progress.stages]:
                for index, _, values in self._pieces(layers, stage):
                    checksums[index] += _checksums(values)
            is_same = torch.equal(self.ranks.sum(checksums).cpu(), tensors["checksums"])
            folder.require_same_data(is_same)
        return Sums(**tensors), progress.stages

    def _no_checksums(self, layers: Sequence[Layer]) -> Tensor:
        count = len(layers[0].versions) + 1
        return torch.zeros(len(layers), count, dtype=torch.int64, device=self.device)

    def _pieces(
        self, layers: Sequence[Layer], stage: list[tuple[int, int]]
    ) -> Iterator[tuple[int, int, Tensor]]:
        """This rank's pieces: a layer's number, where in it they start, and (K + 1, width) values.

        The width is even, so that a checksum can take 8 bytes at a time. Any padding is 0.
        """
        count = len(layers[0].versions) + 1
        width = max(_LEAST_WIDTH, _PIECE[self.device.type] // count)
        width = max(2, min(width, SEGMENT, int(self.memory / (count * _BYTES_A_VALUE))) // 2 * 2)
        on_gpu = self.device.type == "cuda"
        room = torch.empty(count * width, dtype=torch.float64, pin_memory=on_gpu)
        with ThreadPoolExecutor(threads := torch.get_num_threads()) as pool:
            for index, first in stage[self.ranks.rank :: self.ranks.size]:
                layer = layers[index]
                sources, end = [*layer.versions, layer.base], min(layer.size, first + SEGMENT)
                for start in range(first, end, width):
                    size = min(width, end - start)
                    values = room.view(_dtype(layer))[: count * (size + size % 2)].view(count, -1)
                    values[:, size:] = 0
                    read = functools.partial(_read, sources, start, values[:, :size], threads)
                    list(pool.map(read, range(threads)))
                    yield index, start, values.to(self.device)


def _read(sources: list[Rows | None], start: int, into: Tensor, threads: int, thread: int) -> None:
    for source, row in zip(sources[thread::threads], into[thread::threads], strict=True):
        row.zero_() if source is None else source.read_values(start, row)


def _stages(layers: Sequence[Layer]) -> list[list[tuple[int, int]]]:
    """Segments, as a layer's number and a start. They depend on neither `memory` nor the ranks."""
    segments = [(at, start) for at, x in enumerate(layers) for start in range(0, x.size, SEGMENT)]
    length = max(_LEAST_STAGE, -(-len(segments) // _STAGES))
    return [segments[at : at + length] for at in range(0, len(segments), length)]


def _dtype(layer: Layer) -> torch.dtype:
    """The base alone decides, so that leaving a checkpoint out changes no other's checksum."""
    return torch.promote_types(layer.base.dtype, torch.float32)


def _checksums(values: Tensor) -> Tensor:
    return values.view(torch.int64).sum(1)


def _moves(layer: Layer, values: Tensor) -> Tensor:
    """Subtract the base, in place. It is rounded as each checkpoint was, so rounding is no move."""
    kinds = [None if x is None or isinstance(x, Product) else x.dtype for x in layer.versions]
    bases = {kind: values[-1].to(kind).to(values.dtype) for kind in set(kinds) if kind}
    if len(set(kinds)) == 1 and bases:
        values[:-1] -= bases.popitem()[1]
    else:
        for row, kind in zip(values, kinds, strict=False):
            if kind:
                row -= bases[kind]
    return values


def _stamps(layers: Sequence[Layer]) -> list[int] | None:
    """Each file's identity and last change, by which a resumed job need not read it again."""
    sources = [x for layer in layers for x in (layer.base, *layer.versions) if x is not None]
    if not all(source.paths for source in sources):
        return None
    files = dict.fromkeys(path for source in sources for path in source.paths)
    return [x for file in map(Path.stat, files) for x in (file.st_ino, file.st_ctime_ns)]
