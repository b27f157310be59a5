"""The processes that share a job. Alone, every exchange returns what it was given."""

import atexit
import contextlib
import datetime
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from torchbounds.devices import HOST, resolve_device

T = TypeVar("T")
_PATIENCE = datetime.timedelta(minutes=10)
_LEAVING_SECONDS = 30.0


class RankLost(ConnectionError):
    """Another rank failed or stopped answering."""


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    device: torch.device = HOST  # where tensors are exchanged

    @classmethod
    def current(cls, distributed: bool, device: torch.device = HOST) -> "Ranks":
        """The default group, for a job that computes on `device`."""
        if not distributed:
            return cls()
        if not (dist.is_available() and dist.is_initialized()):
            raise ValueError("distributed=True needs torch.distributed.init_process_group first")
        return cls(dist.get_rank(), dist.get_world_size(), _exchange_device(device))

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def sum(self, tensor: Tensor) -> Tensor:
        return self._reduce(tensor, "SUM")

    def max(self, tensor: Tensor) -> Tensor:
        return self._reduce(tensor, "MAX")

    def _reduce(self, tensor: Tensor, operation: str) -> Tensor:
        if self.size == 1:
            return tensor
        shared = tensor.detach().to(self.device, copy=True)
        with self._talking():
            dist.all_reduce(shared, getattr(dist.ReduceOp, operation))
        return shared.to(tensor.device)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            with self._talking():
                dist.all_gather_object(values, value)
        return values

    def from_leader(self, action: Callable[[], T]) -> T:
        """Run an action on rank 0 alone. Every rank gets its result, or its refusal."""
        if self.size == 1:
            return action()
        outcome: T | Exception | None = None
        if self.leads:
            try:
                outcome = action()
            except (ValueError, OSError) as error:
                outcome = error
        shared = self.gather(outcome)[0]
        if isinstance(shared, Exception):
            raise shared
        return shared  # type: ignore[return-value]

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        # NCCL sends objects through the current device, which the caller may never have set.
        on_gpu = self.device.type == "cuda"
        try:
            with torch.cuda.device(self.device) if on_gpu else contextlib.nullcontext():
                yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise RankLost(f"rank {self.rank} stopped because another rank failed") from error


def _exchange_device(computing: torch.device) -> torch.device:
    # `get_backend` says "undefined" for a group that was made with no argument.
    if "cpu:" in dist.get_backend_config():
        return HOST
    bound = getattr(dist.group.WORLD, "bound_device_id", None)
    return bound or (computing if computing.type == "cuda" else resolve_device("cuda"))


@contextlib.contextmanager
def torchrun_job(device: torch.device) -> Iterator[bool]:
    """Whether this process is a rank, once it has joined any job that the environment describes."""
    if dist.is_available() and dist.is_initialized():
        yield True
    elif int(os.environ.get("WORLD_SIZE", "1")) == 1 or "RANK" not in os.environ:
        yield False
    else:
        with joined(device):
            yield True


@contextlib.contextmanager
def joined(device: torch.device, meeting: str = "env://") -> Iterator[None]:
    """Take this process's place in the job: NCCL on GPUs, else gloo."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if device.type != "cuda":
        dist.init_process_group("gloo", meeting, _PATIENCE, size, rank)
        # Its threads free tensors late, and abort the process if Python has begun to shut down.
        atexit.register(dist.destroy_process_group)
        yield
        return
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", meeting, _PATIENCE, size, rank, device_id=device)
    yield
    # Destroying it waits for the other ranks. So a rank that has failed just exits, and one that
    # has finished waits only so long for any that died after the last exchange.
    leaving = threading.Thread(target=dist.destroy_process_group, daemon=True)
    leaving.start()
    leaving.join(_LEAVING_SECONDS)
