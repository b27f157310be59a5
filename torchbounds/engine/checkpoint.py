"""How far `evaluate` has got, kept so that it can be resumed with any chunk size or ranks."""

import time
import uuid
from typing import Any

import torch
from torch import Tensor

from torchbounds.engine.checksum import MODULUS, checksum
from torchbounds.engine.outputs import Outputs
from torchbounds.engine.ranks import Ranks
from torchbounds.engine.running_stats import RunningStats
from torchbounds.engine.sources import Chunk, Source
from torchbounds.runs import schema
from torchbounds.runs.folder import Run

_CHECKPOINT_SECONDS = 2.0
_FACTS = {
    "done": int,
    "checksum": int,
    "sealed": bool,
    "stamps": [int],
    "job?": str,
    "replaceable?": [[int]],
    "crcs?": [int],
}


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
        saved, facts = ranks.from_leader(self._load)
        self.done, self.sealed = facts.get("done", 0), facts.get("sealed", False)
        self.expected, self.checksum, self.saved_at = facts.get("checksum"), 0, time.monotonic()
        self.job = facts.get("job") or ranks.from_leader(lambda: uuid.uuid4().hex)
        outputs.belong_to(self.job)
        if saved and ranks.leads:
            stats.merge(saved)
        if not self.done:
            ranks.from_leader(outputs.begin)
            self._save(0)

    def _load(self) -> tuple[dict[str, Tensor], dict]:
        if self.run is None:
            return {}, {}
        saved, facts = self.run.load_checkpoint(self._is_whole)
        self.outputs.replaceable += facts.get("replaceable") or []
        self.outputs.require_free(resuming=True)
        if not facts or (facts["sealed"] and facts.get("digests", []) == self.outputs.digests()):
            return saved, facts
        self.run.require_same_data(facts["stamps"] == self.stamps)
        self.outputs.belong_to(facts.get("job", ""))
        # If the output has gone, is damaged or is now another job's, every row is bounded again.
        if facts["sealed"] or not self.outputs.are_claimed():
            return {}, {}
        crcs = self.outputs.crcs(0, facts["done"])
        if facts.get("crcs", crcs) != crcs:
            return {}, {}
        self.summed_rows, self.crcs = facts["done"], crcs
        return saved, facts

    def _is_whole(self, saved: dict[str, Tensor], facts: object) -> bool:
        return schema.conforms(facts, _FACTS) and self.stats.can_merge(saved)

    def unseen(self, chunk: Chunk) -> tuple[Tensor | None, int]:
        """This rank's part of a chunk that still has to be bounded, and its first row."""
        start, stop, theta = chunk
        if self.run is None:
            return theta, start
        seen = min(max(self.done - start, 0), stop - start)
        if theta is not None and seen:
            self.checksum += checksum(theta[:seen], start)
        if start < self.done <= stop:
            self.run.require_same_data(self._total_checksum() == self.expected)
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
        return self._everyone()

    def _total_checksum(self) -> int:
        return sum(self.ranks.gather(self.checksum)) % MODULUS

    def _everyone(self) -> RunningStats:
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
        facts: dict[str, Any] = {
            "done": done,
            "checksum": self._total_checksum(),
            "sealed": sealed,
            "job": self.job,
        }
        state = self._everyone().state()
        if self.ranks.leads:
            if not sealed:
                self.crcs = self.outputs.crcs(self.summed_rows, done, self.crcs)
                self.summed_rows = done
            facts |= {"digests": self.outputs.digests()} if sealed else {"crcs": self.crcs}
            facts |= {"stamps": self.stamps, "replaceable": self.outputs.replaceable}
            self.run.save_checkpoint(state, facts)
        self.saved_at = time.monotonic()
