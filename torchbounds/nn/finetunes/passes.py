"""The two passes over the checkpoints. Each holds one piece of every checkpoint at a time."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchbounds import runs
from torchbounds.devices import HOST
from torchbounds.engine.ranks import Ranks
from torchbounds.io.lora import Product
from torchbounds.io.npy_writer import NpyWriter
from torchbounds.nn.finetunes.matching import Layer
from torchbounds.runs import network_file
from torchbounds.runs.folder import Run
from torchbounds.runs.network_file import SEGMENT

# Values in a piece, over all checkpoints: what a CPU's last cache holds, or what fills a GPU.
_PIECE = {"cpu": 2**21, "cuda": 2**26}
_BLOCK = 2**17  # values
_WORTH_A_SYNC = 2**19  # bytes
_MOST_THREADS = 8
_LEAST_WIDTH = 2**14  # Below this, opening a file costs more than reading from it.
_BYTES_A_VALUE = 32  # on the host and the device, as read and in float64
_STAGES = 32  # how often the ranks meet in a pass
_LEAST_STAGE = 16  # segments, so that every rank and thread has work
_SECONDS_BETWEEN_SAVES = 5.0


class _Segment(NamedTuple):
    """A range of one layer's flattened weights: the unit of work for ranks and threads."""

    layer: int
    start: int
    stop: int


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
            span = slice(stage[0].layer, stage[-1].layer + 1)
            grams = torch.zeros_like(sums.grams[span], device=self.device)
            checksums = torch.zeros_like(sums.checksums[span], device=self.device)
            for segment, (gram, checksum) in self._each(stage, layers, _gram):
                grams[segment.layer - span.start] += gram
                checksums[segment.layer - span.start] += checksum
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
        disk, syncs = ThreadPoolExecutor(1), list[Future[None]]()
        ranks.from_leader(writer.begin)

        def write(segment: _Segment, start: int, moves: Tensor) -> None:
            size, first = layers[segment.layer].size, starts[segment.layer]
            rows = (combinations.to(moves.dtype) @ moves[:-1, : size - start]).float().cpu()
            for at, row in zip(range(first, math.prod(shape), shape[1]), rows, strict=True):
                writer.write(at + start, row)
                crcs.add(at, start, row.numpy())
            if start == segment.start and rows.nbytes > _WORTH_A_SYNC:
                # The disk can be busy while the next pieces are computed.
                syncs.append(disk.submit(writer.sync))

        with disk:
            for number, stage in enumerate(stages):
                self.say(f"writing the prior: {number / len(stages):.0%}")
                for segment, (_, checksum) in self._each(stage, layers, write):
                    checksums[segment.layer] += checksum
                ranks.gather(None)  # so that no rank waits long enough to give up
        for sync in syncs:  # A failed write is reported only once, to whichever sync meets it.
            sync.result()
        if ranks.size > 1:
            writer.sync()
        for at, which in (ranks.sum(checksums).cpu() != expected).nonzero().tolist():
            changed = layers[at].sources[which] or layers[at].base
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
                for segment, (_, checksum) in self._each(stage, layers, lambda *_: None):
                    checksums[segment.layer] += checksum
            is_same = torch.equal(self.ranks.sum(checksums).cpu(), tensors["checksums"])
            folder.require_same_data(is_same)
        return Sums(**tensors), progress.stages

    def _no_checksums(self, layers: Sequence[Layer]) -> Tensor:
        count = len(layers[0].versions) + 1
        return torch.zeros(len(layers), count, dtype=torch.int64, device=self.device)

    def _each(
        self,
        stage: list[_Segment],
        layers: Sequence[Layer],
        work: Callable[[_Segment, int, Tensor], Tensor | None],
    ) -> list[tuple[_Segment, tuple[Tensor | float, Tensor]]]:
        """For each of this rank's segments, the sum of `work` over its pieces, and its checksums.

        `work` gets where a piece starts in its layer, and (K + 1, width) values: the moves, and
        then the base. Each thread takes whole segments, so one reads while another computes.
        """
        own, count = stage[self.ranks.rank :: self.ranks.size], len(layers[0].versions) + 1
        threads = max(1, min(torch.get_num_threads(), len(own), _MOST_THREADS))
        width = max(_LEAST_WIDTH, _PIECE[self.device.type] // count)
        width = min(width, int(self.memory / (threads * count * _BYTES_A_VALUE)))
        width = max(2, width - width % 2)  # A checksum takes 8 bytes at a time.

        def through(segment: _Segment) -> tuple[Tensor | float, Tensor]:
            layer = layers[segment.layer]
            # The base alone decides, so that leaving a checkpoint out changes no other's checksum.
            dtype = torch.promote_types(layer.base.dtype, torch.float32)
            room = torch.empty(
                count * min(width, segment.stop - segment.start + 1),
                dtype=dtype,
                device=HOST,
                pin_memory=self.device.type == "cuda",
            )
            total: Tensor | float = 0.0
            checksums = torch.zeros(count, dtype=torch.int64, device=self.device)
            for start in range(segment.start, segment.stop, width):
                values = _read(layer, start, min(width, segment.stop - start), room).to(self.device)
                checksums += values.view(torch.int64).sum(1)
                if (part := work(segment, start, _moves(layer, values))) is not None:
                    total = total + part
            return total, checksums

        with _threads(threads) as pool:
            return list(zip(own, pool.map(through, own), strict=True))


@contextlib.contextmanager
def _threads(count: int) -> Iterator[ThreadPoolExecutor]:
    """A pool that divides torch's own threads among its workers, who would otherwise fight."""
    allowed = torch.get_num_threads()

    def take_a_share() -> None:
        torch.get_num_threads()  # A thread's first use of torch would undo the next line.
        torch.set_num_threads(max(1, allowed // count))

    pool = ThreadPoolExecutor(count, initializer=take_a_share)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(allowed)


def _stages(layers: Sequence[Layer]) -> list[list[_Segment]]:
    """They depend on neither `memory` nor the ranks, so that a job can resume with others."""
    segments = [
        _Segment(at, start, min(layer.size, start + SEGMENT))
        for at, layer in enumerate(layers)
        for start in range(0, layer.size, SEGMENT)
    ]
    length = max(_LEAST_STAGE, math.ceil(len(segments) / _STAGES))
    return [segments[at : at + length] for at in range(0, len(segments), length)]


def _read(layer: Layer, start: int, size: int, room: Tensor) -> Tensor:
    """Each checkpoint's values and then the base's, padded with a 0 to an even width."""
    sources = layer.sources
    values = room[: len(sources) * (size + size % 2)].view(len(sources), -1)
    values[:, size:] = 0
    for source, row in zip(sources, values[:, :size], strict=True):
        row.zero_() if source is None else source.read_values(start, row)
    return values


def _gram(segment: _Segment, start: int, moves: Tensor) -> Tensor:
    """In float64. A CPU converts only as much at a time as stays in its cache."""
    width = max(256, _BLOCK // len(moves)) if moves.is_cpu else moves.shape[1]
    gram = moves.new_zeros(len(moves), len(moves), dtype=torch.float64)
    for block in moves.split(width, 1):
        precise = block.double()
        gram.addmm_(precise, precise.T)
    return gram


def _moves(layer: Layer, values: Tensor) -> Tensor:
    """Subtract the base, in place. Where a checkpoint has only rounded it, that is no move."""
    base = values[-1]
    whole = {at: x for at, x in enumerate(layer.versions) if x and not isinstance(x.rows, Product)}
    kinds = {version.rounding for version in whole.values()}
    rounded = {kind: base.to(kind or base.dtype).to(base.dtype) for kind in kinds}
    if len(kinds) == 1 and len(whole) == len(layer.versions):
        values[:-1] -= rounded[kinds.pop()]
    else:
        for at, version in whole.items():
            values[at] -= rounded[version.rounding]
    return values


def _stamps(layers: Sequence[Layer]) -> list[int] | None:
    """Each file's identity and last change, by which a resumed job need not read it again."""
    sources = [x for layer in layers for x in layer.sources if x is not None]
    if not all(source.paths for source in sources):
        return None
    files = dict.fromkeys(path for source in sources for path in source.paths)
    return [x for file in map(Path.stat, files) for x in (file.st_ino, file.st_ctime_ns)]
