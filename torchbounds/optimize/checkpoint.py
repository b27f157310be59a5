"""A search's record: TensorBoard scalars, the best prior so far, and what it needs to resume.

The checkpoint holds every evaluation of the objective, and no optimiser state. A resumed search
starts from the beginning and finds its answers ready, so it takes the very same path.

An answer is found by its point's exact bytes, but a GPU's sums differ in their last bits from one
run to the next. So whatever else the path depends on, such as its start and its coordinates, is
pinned: stored the first time, and taken from the checkpoint from then on.
"""

import collections
import contextlib
import hashlib
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils import _pytree as pytree

from torchbounds import runs
from torchbounds.engine.ranks import Ranks
from torchbounds.optimize.lbfgs import Function, Point
from torchbounds.priors.base import Prior
from torchbounds.runs.events import Events
from torchbounds.runs.folder import Run

T = TypeVar("T")
Progress = Callable[[int, float], None]
_LARGEST_REMEMBERED = 2**14  # coordinates; a larger search is computed again instead
_ENTRIES_LOGGED = 8


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during a search. `prior` is the best so far, which the run folder also holds."""

    def __init__(self, prior: Prior) -> None:
        super().__init__()
        self.prior = prior


class SearchCheckpoint:
    """Logs a search's steps and remembers its evaluations. Without a run it writes nothing."""

    def __init__(self, run: Run | None, ranks: Ranks, progress: Progress | None) -> None:
        self.run, self.progress = run if ranks.leads else None, progress
        self.remembering, self.history = run is not None, list[float]()
        self.events: Events | None = None
        self.best: tuple[float, Prior] | None = None
        tensors, saved = ranks.from_leader(lambda: _load(run))
        self.known = {
            key: (value, tensors["gradients"][index].numpy(), parts)
            for index, (key, value, parts) in enumerate(saved)
        }
        self.pins = {name: tensor for name, tensor in tensors.items() if name != "gradients"}
        self.times_pinned = collections.Counter[str]()
        self.next_save = 0.0

    def pinned(self, label: str, value: T) -> T:
        """The value, or the one that an earlier attempt had on the same call with this label.

        It holds floats, and float64 tensors on the CPU, in tuples, lists, dictionaries and priors.
        """
        if not self.remembering:
            return value
        self.times_pinned[label] += 1
        leaves, structure = pytree.tree_flatten(value)
        kept = []
        for at, leaf in enumerate(leaves):
            name = f"{label} {self.times_pinned[label]}.{at}"
            if name in self.pins:
                kept.append(self.pins[name] if torch.is_tensor(leaf) else self.pins[name].item())
            else:
                own = torch.as_tensor(leaf, dtype=torch.float64, device="cpu").detach()
                self.pins[name] = own.clone(memory_format=torch.contiguous_format)
                kept.append(leaf)
        return pytree.tree_unflatten(kept, structure)

    def remembered(self, function: Function, stage: str) -> Function:
        """The function, answering from the checkpoint at points seen before in this stage."""

        def recall(x: np.ndarray) -> Point:
            if not self.remembering or len(x) > _LARGEST_REMEMBERED:
                return function(x)
            key = hashlib.sha256(stage.encode() + x.tobytes()).hexdigest()[:32]
            if key not in self.known:
                point = function(x)
                self.known[key] = point.value, point.gradient, point.parts
                if time.monotonic() > self.next_save:
                    self.save()
            return Point(x, *self.known[key])

        return recall

    def save(self) -> None:
        if self.run is None:
            return
        began, entries = time.monotonic(), list(self.known.items())
        gradients = torch.from_numpy(np.array([entry[1] for _, entry in entries]))
        evaluations = [(key, value, parts) for key, (value, _, parts) in entries]
        progress = runs.documents.SearchProgress(evaluations=evaluations)
        self.run.save_checkpoint({"gradients": gradients, **self.pins}, progress)
        # Saving never takes more than a twentieth of the time.
        self.next_save = time.monotonic() + max(0.2, 20 * (time.monotonic() - began))

    @contextlib.contextmanager
    def recording(self, keep: Callable[[Run, Prior], None]) -> Iterator[None]:
        """Log to the run while inside. On Ctrl-C, `keep` stores the best prior so far."""
        with contextlib.ExitStack() as stack:
            self.events = stack.enter_context(self.run.events()) if self.run else None
            try:
                yield
            except KeyboardInterrupt:
                if self.best is None:
                    raise
                if self.run:
                    keep(self.run, self.best[1])
                    self.save()
                raise Interrupted(self.best[1]) from None

    def step(self, objective: float, prior: Prior, scalars: dict[str, float]) -> None:
        step = len(self.history)
        self.history.append(objective)
        if self.best is None or objective < self.best[0]:
            self.best = objective, prior
        if self.events:
            self.events.scalars({"objective": objective, **scalars, **_scalars(prior)}, step)
        if self.progress:
            self.progress(step, objective)

    def finish(self, settings: dict[str, Any], prior: Prior, objective: float) -> None:
        if self.events:
            tuned = {tag.removeprefix("prior/"): value for tag, value in _scalars(prior).items()}
            self.events.hparams(
                {"family": prior.family, **settings, **tuned}, {"objective/final": objective}
            )
        self.save()


def _load(run: Run | None) -> tuple[dict[str, torch.Tensor], list[Any]]:
    if run is None:
        return {}, []

    def has_each_gradient(tensors: dict[str, torch.Tensor], progress: Any) -> bool:
        return "gradients" in tensors and len(tensors["gradients"]) == len(progress.evaluations)

    tensors, progress = run.load_checkpoint(runs.documents.SearchProgress, has_each_gradient)
    return tensors, progress.evaluations if progress else []


def _scalars(prior: Prior) -> dict[str, float]:
    scalars = {}
    for name, value, _ in prior._hyperparameters():
        if value.numel() == 1:
            scalars[f"prior/{name}"] = value.item()
        elif value.numel() <= _ENTRIES_LOGGED:
            scalars |= {f"prior/{name}.{i}": x for i, x in enumerate(value.flatten().tolist())}
        else:
            scalars |= {
                f"prior/{name}.{how}": getattr(value, how)().item()
                for how in ("min", "mean", "max")
            }
    return scalars
