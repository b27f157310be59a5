"""How far `evaluate` has got, kept so that it can be resumed with any chunk size or ranks."""

import time
import uuid

import torch
from torch import Tensor

from torchbounds import runs
from torchbounds.engine.checksum import MODULUS, checksum
from torchbounds.engine.outputs import Outputs
from torchbounds.engine.ranks import Ranks
from torchbounds.engine.running_stats import RunningStats
from torchbounds.engine.sources import Chunk, Source
from torchbounds.runs.folder import Run

_CHECKPOINT_SECONDS = 2.0


class EvaluationCheckpoint:
    """Every row before `done` is in the checkpoint's statistics and in the output files.

    A resumed job reads those rows again only to check that they are the same. The rows after
    them were never seen, so for those it relies on the files' times of change.
    """

    def __init__(
        self, run: Run | None, source: Source, stats: RunningStats, outputs: Outputs, ranks: Ranks
    ) -> None:
        self.run, self.stats, self.outputs, self.ranks = run, stats, outputs, ranks
        self.stamps = [path.stat().st_mtime_ns for path in source.paths]
        self.summed_rows, self.crcs = 0, [0, 0]  # of the output files, on the leader
        saved, progress = ranks.from_leader(self._load)
        self.done, self.sealed = (progress.done, progress.sealed) if progress else (0, False)
        self.saved_checksum = progress.checksum if progress else None
        self.checksum, self.saved_at = 0, time.monotonic()
        self.job = (progress.job if progress else "") or ranks.from_leader(lambda: uuid.uuid4().hex)
        outputs.belong_to(self.job)
        if saved and ranks.leads:
            stats.merge(saved)
        if not self.done:
            ranks.from_leader(outputs.begin)
            self._save(0)

    def _load(self) -> tuple[dict[str, Tensor], "runs.documents.EvaluateProgress | None"]:
        """The saved statistics and progress, or nothing if the job must start again."""
        if self.run is None:
            return {}, None
        saved, progress = self.run.load_checkpoint(
            runs.documents.EvaluateProgress, lambda tensors, _: self.stats.can_merge(tensors)
        )
        self.outputs.replaceable += progress.replaceable if progress else []
        self.outputs.require_free(resuming=True)
        if progress is None or (progress.sealed and progress.digests == self.outputs.digests()):
            return saved, progress
        self.run.require_same_data(progress.stamps == self.stamps)
        self.outputs.belong_to(progress.job)
        # If the output has gone, is damaged or is now another job's, every row is bounded again.
        if progress.sealed or not self.outputs.are_claimed():
            return {}, None
        crcs = self.outputs.crcs(0, progress.done)
        if progress.crcs not in (None, crcs):
            return {}, None
        self.summed_rows, self.crcs = progress.done, crcs
        return saved, progress

    def unseen(self, chunk: Chunk) -> tuple[Tensor | None, int]:
        """This rank's part of a chunk that still has to be bounded, and its first row."""
        start, stop, theta = chunk
        if self.run is None:
            return theta, start
        seen = min(max(self.done - start, 0), stop - start)
        if theta is not None and seen:
            self.checksum += checksum(theta[:seen], start)
        if start < self.done <= stop:
            self.run.require_same_data(self._total_checksum() == self.saved_checksum)
        self.run.require_same_data(stop <= self.done or not self.sealed)
        if theta is None or stop <= self.done:
            return None, stop
        self.checksum += checksum(theta[seen:], start + seen)
        return theta[seen:], start + seen

    def end_round(self, stop: int) -> None:
        """Meeting after each round also tells the ranks soon if one of them has failed."""
        waited = self.ranks.max(torch.tensor(time.monotonic() - self.saved_at))
        if stop > self.done and waited > _CHECKPOINT_SECONDS:
            self._save(stop)

    def close(self, rows: int) -> RunningStats:
        """Publish the outputs, and return the statistics of all the ranks."""
        if self.run is not None:
            self.run.require_same_data(rows >= self.done)
        if not self.sealed:
            self.outputs.sync()
            self.ranks.gather(None)
            self.ranks.from_leader(lambda: self.outputs.seal(rows))
            self._save(rows, sealed=True)
        self.ranks.from_leader(self.outputs.publish)
        return self._stats_of_all_ranks()

    def _total_checksum(self) -> int:
        return sum(self.ranks.gather(self.checksum)) % MODULUS

    def _stats_of_all_ranks(self) -> RunningStats:
        if self.ranks.size == 1:
            return self.stats
        total = RunningStats(len(self.stats.sums), torch.device("cpu"))
        for state in self.ranks.gather(self.stats.state()):
            total.merge(state)
        return total

    def _save(self, done: int, sealed: bool = False) -> None:
        if self.run is None:
            return
        if not sealed:
            self.outputs.sync()
        checksum, state = self._total_checksum(), self._stats_of_all_ranks().state()
        if self.ranks.leads:
            if not sealed:
                self.crcs = self.outputs.crcs(self.summed_rows, done, self.crcs)
                self.summed_rows = done
            progress = runs.documents.EvaluateProgress(
                done=done,
                checksum=checksum,
                sealed=sealed,
                stamps=self.stamps,
                job=self.job,
                replaceable=self.outputs.replaceable,
                crcs=None if sealed else self.crcs,
                digests=self.outputs.digests() if sealed else [],
            )
            self.run.save_checkpoint(state, progress)
        self.saved_at = time.monotonic()
