"""Tuning a prior for a whole network, from past fine-tunes of it."""

import contextlib
import dataclasses
import hashlib
import os
import tempfile
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchbounds import runs
from torchbounds.devices import HOST, entry_point, resolve_device
from torchbounds.engine.job import require_budget
from torchbounds.engine.ranks import Ranks
from torchbounds.io.rows import InMemory
from torchbounds.io.state_dicts import Network, list_networks, open_network
from torchbounds.nn.finetunes import leave_one_out
from torchbounds.nn.finetunes.leave_one_out import Choice
from torchbounds.nn.finetunes.matching import Layer, Matched, match, sample_of
from torchbounds.nn.finetunes.passes import Passes
from torchbounds.nn.finetunes.result import TunedNetwork
from torchbounds.nn.finetunes.screening import screen
from torchbounds.optimize.checkpoint import Progress
from torchbounds.priors.network import SAMPLE, BaseTensor, NetworkPrior
from torchbounds.runs import network_file, ownership, worth
from torchbounds.runs.events import Events
from torchbounds.runs.folder import Run
from torchbounds.runs.job import Job, Store, run_job

MAX_CHECKPOINTS = 1000


@entry_point
def tune(
    base: Network,
    checkpoints: Iterable[Network] | Mapping[str, Network] | str | os.PathLike[str],
    *,
    rank: int | None = None,
    key: str | Sequence[str] | None = None,
    run: str | os.PathLike[str] | None = None,
    resume: bool = False,
    max_steps: int = 1000,
    device: str | torch.device | None = None,
    memory: float = 2**29,
    distributed: bool = False,
    progress: Progress | None = None,
    status: Callable[[str], None] | None = None,
) -> TunedNetwork:
    """A prior N(μ, FFᵀ + diag(s²)) on a network's move δ from its base, for `Adapted`.

    μ is the checkpoints' mean move, shrunk, and F their leading principal directions. The shrinkage
    and each tensor's s minimise the mean of ½ (δ − μ)ᵀΣ⁻¹(δ − μ) + ½ ln det(I + hΣ) over the
    checkpoints, each with μ and F made from the others. That is the regret bound of a linear model
    of large curvature h. For a network it is a criterion, and no guarantee.

    Args:
        base: A module, a state dict, a .pt or .safetensors file, or a saved model's folder.
        checkpoints: Its fine-tunes, each on a task of its own, in those forms or as PEFT's LoRA
            folders. A list, a dictionary by name, a folder or a glob. They are read twice.
        rank: The most directions to keep. None is 8.
        key: Names or patterns of the base's tensors or layers. The prior then covers only those.
        run, resume, max_steps, memory, distributed, progress: As for `tune`. Without a run, the
            prior is mapped from a temporary file.
        device: Where the passes compute. None is where the base is.
        status: Called now and then with a line that says how far a pass has got.

    Example:
        >>> base = torch.nn.Linear(100, 10, bias=False)
        >>> shared = torch.randn(10, 100)
        >>> past = [{"weight": base.weight + z * shared + torch.randn(10, 100) / 10}
        ...         for z in torch.linspace(-2, 2, 12)]
        >>> tuned = tb.nn.tune(base, past, rank=1)
        >>> round(tuned.explained, 2), round(tuned.prior.scales["weight"], 1)
        (0.99, 0.1)
    """
    if rank is not None and not (type(rank) is int and rank >= 0):
        raise ValueError(f"rank must be a whole number that is 0 or more; got {rank!r}")
    if not (isinstance(max_steps, int) and max_steps > 0):
        raise ValueError(f"max_steps must be a positive whole number; got {max_steps!r}")
    keys = [key] if isinstance(key, str) else key or []
    if not (isinstance(keys, Sequence) and all(isinstance(name, str) for name in keys)):
        raise ValueError(f"key must be a name or a pattern, or a list of them; got {key!r:.80}")
    require_budget(memory)
    named = list_networks(checkpoints, MAX_CHECKPOINTS)
    opened = [open_network(network, name) for name, network in named]
    matched = match(open_network(base, "the base"), opened, keys)
    layers = [layer for layer in matched.layers if any(layer.versions)]
    if not layers:
        raise ValueError("the checkpoints have none of the chosen tensors in the base's shape")
    place = _device_of(layers[0]) if device is None else resolve_device(device)
    passes = Passes(place, memory, Ranks.current(distributed, place), status or (lambda line: None))
    most = leave_one_out.DEFAULT_RANK if rank is None else rank
    job = _Tuning(matched, layers, passes, most, max_steps, progress)
    result = run_job(Job(job.settings, job.compute), run, resume, passes.ranks)
    for warning in result.warnings:
        warnings.warn(warning, stacklevel=3)
    return result


@dataclasses.dataclass(frozen=True)
class _Tuning:
    """`layers` are the matched ones that some checkpoint has, and so must be read."""

    matched: Matched
    layers: list[Layer]
    passes: Passes
    rank: int
    max_steps: int
    progress: Progress | None

    def settings(self) -> dict[str, Any]:
        """The values are checked later, against the first pass's checksums."""
        layout = [(x.name, x.base.shape, _sample(x)) for x in self.matched.layers]
        data = {
            "checkpoints": len(self.matched.checkpoints),
            "base": hashlib.sha256(repr(layout).encode()).hexdigest(),
        }
        search = {"rank": self.rank, "max_steps": self.max_steps}
        return {"command": ownership.TUNE_NETWORK, **search, "data": data}

    def compute(self, folder: Run | None) -> tuple[TunedNetwork, Store]:
        ranks = self.passes.ranks
        sums = self.passes.measure(self.layers, folder)
        if folder and ranks.from_leader(lambda: folder.finished):
            return TunedNetwork.load(folder), lambda finished: finished.result()
        try:
            screened = screen(self.matched, self.layers, sums)
        except ValueError:
            if folder and ranks.leads:  # These checkpoints can never finish the run.
                folder.abandon()
            raise
        kept, firsts = screened.kept, [group[0] for group in screened.moving]
        layers = [
            dataclasses.replace(layer, versions=[layer.versions[at] for at in kept])
            for layer in (self.layers[at] for at in firsts)
        ]
        choice = self._search(layers, sums.grams[firsts][:, kept][:, :, kept], folder)
        moving = tuple(
            _described([self.layers[at] for at in group], scale)
            for group, scale in zip(screened.moving, choice.scales.tolist(), strict=True)
        )
        covered = {name for tensor in moving for name in tensor.names}
        fixed = tuple(_described([x]) for x in self.matched.layers if x.name not in covered)
        expected = sums.checksums[firsts][:, [*kept, -1]]
        prior = NetworkPrior(moving, fixed, *self._write(layers, choice, expected, folder))
        result = _document(prior, choice, self.matched, kept, screened.skipped)

        def store(folder: Run) -> "runs.documents.NetworkResult":
            network_file.write_description(folder.path, prior)
            return result

        return TunedNetwork.of(prior, result, folder), store

    def _search(self, layers: list[Layer], grams: Tensor, folder: Run | None) -> Choice:
        """Every rank searches, and all take the first one's answer."""
        ranks, steps = self.passes.ranks, iter(range(self.max_steps + 1))
        events: Events | None = folder.events() if folder and ranks.leads else None

        def on_step(objective: float, gain: float, scales: Tensor, shrinkage: float) -> None:
            step = next(steps)
            if events:
                each = {f"scale/{x.name}": s for x, s in zip(layers, scales.tolist(), strict=True)}
                whole = {
                    "objective": objective,
                    "objective/gain": gain,
                    "prior/shrinkage": shrinkage,
                }
                events.scalars(whole | each, step)
            if self.progress:
                self.progress(step, objective)

        with events or contextlib.nullcontext():
            sizes = torch.tensor([layer.size for layer in layers], dtype=torch.float64)
            choice = leave_one_out.choose(grams, sizes, self.rank, self.max_steps, on_step)
            if events:
                shown = {"family": NetworkPrior.family, "rank": len(choice.combinations) - 1}
                scores = {
                    "objective/final": choice.history[-1],
                    "prior/explained": choice.explained,
                }
                events.hparams(shown | {"checkpoints": grams.shape[1]}, scores)
        return ranks.from_leader(lambda: choice)

    def _write(
        self, layers: list[Layer], choice: Choice, expected: Tensor, folder: Run | None
    ) -> tuple[Tensor, int]:
        """The prior's vectors, and their checksum."""
        with contextlib.ExitStack() as stack:
            if folder:
                passes, home = self.passes, folder.path
            else:  # Ranks may have no folder in common, so each makes the whole prior.
                passes = dataclasses.replace(self.passes, ranks=Ranks())
                scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
                home = Path(stack.enter_context(scratch))
            checksum = passes.combine(
                layers, choice.combinations, home / ownership.VECTORS, expected
            )
            return network_file.mapped(home / ownership.VECTORS), checksum


def _device_of(layer: Layer) -> torch.device:
    is_on_a_gpu = isinstance(layer.base, InMemory) and layer.base.tensor.is_cuda
    return layer.base.whole().device if is_on_a_gpu else HOST


def _sample(layer: Layer) -> tuple[float, ...]:
    return tuple(sample_of(layer.base, SAMPLE).double().nan_to_num().tolist())


def _described(tied: list[Layer], scale: float = 0.0) -> BaseTensor:
    return BaseTensor(tuple(x.name for x in tied), tied[0].base.shape, _sample(tied[0]), scale)


def _document(
    prior: NetworkPrior,
    choice: Choice,
    matched: Matched,
    kept: list[int],
    skipped: list[tuple[str, str]],
) -> "runs.documents.NetworkResult":
    steps, by_tensor = len(choice.history) - 1, choice.explained_by_tensor.tolist()
    is_weight_decay = prior.rank == 0 and choice.shrinkage == 0
    ending = (
        "stopped after {} steps, before converging" if choice.exhausted else "converged in {} steps"
    )
    return runs.documents.NetworkResult(
        rows=len(kept),
        converged=not choice.exhausted,
        message=ending.format(steps),
        warnings=[
            *(f"{name} is left out, since it {why}" for name, why in skipped),
            *matched.warnings,
            *([worth.SHARES_NOTHING] if is_weight_decay else []),
        ],
        history=choice.history,
        objective=choice.history[-1],
        initial=choice.history[0],
        weight_decay=choice.weight_decay,
        steps=steps,
        explained=choice.explained,
        shrinkage=choice.shrinkage,
        rank=prior.rank,
        verdict=worth.network_in_words(choice.explained, is_weight_decay),
        checkpoints=[matched.checkpoints[at] for at in kept],
        skipped=skipped,
        tensors={
            tensor.names[0]: runs.documents.TensorResult(
                weights=tensor.size, scale=tensor.scale, explained=share
            )
            for tensor, share in zip(prior.moving, by_tensor, strict=True)
        },
    )
