"""A prior from past fine-tunes: what it gains, and what tuning it and training under it cost."""

import copy
import statistics
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional

import torchbounds as tb
from benchmarks import fashion
from benchmarks.resnet import resnet18
from benchmarks.scale import _extra_bytes
from benchmarks.timing import Bench

DECAY_SCALES = 0.05, 0.1, 0.15, 0.2, 0.3


def gain(bench: Bench) -> None:
    """A 196-48-10 network, on Fashion-MNIST tasks that each turn and shift the images."""
    if not fashion.FOLDER.is_dir():
        print(f"{fashion.FOLDER} is absent (Debian's dataset-fashion-mnist), so this is left out")
        return
    images, labels = fashion.read()
    images = 2 * functional.avg_pool2d(images, 2)

    def task(first: int, last: int, count: int) -> tuple[Tensor, Tensor]:
        rows = first + torch.randperm(last - first)[:count]
        return fashion.turned_and_shifted(images[rows]), labels[rows]

    base = nn.Sequential(nn.Flatten(), nn.Linear(196, 48), nn.ReLU(), nn.Linear(48, 10))
    fashion.train(base, images[:15_000], labels[:15_000], steps=2000)
    past = [fashion.train(copy.deepcopy(base), *task(15_000, 45_000, 2000)) for _ in range(30)]
    new = [task(45_000, 60_000, 2050) for _ in range(max(1, 10 // bench.shrink))]

    def mean_scores(adapt: fashion.Method) -> tuple[float, float]:
        scores = [fashion.score(adapt(x[:50], y[:50]), x[50:], y[50:]) for x, y in new]
        return statistics.mean(x for x, _ in scores), statistics.mean(x for _, x in scores)

    to_base = min(mean_scores(fashion.weight_decay(base, scale)) for scale in DECAY_SCALES)
    print(f"{to_base[0]:11.3f} nats  weight decay towards the base, {to_base[1]:.1%} wrong")
    for count, targets in (30, (0.72, 0.8)), (4, (1, 1)):
        mean, tuned = fashion.averaged(past[:count]), tb.nn.tune(base, past[:count])
        to_mean = min(mean_scores(fashion.weight_decay(mean, scale)) for scale in DECAY_SCALES)
        ours = mean_scores(fashion.under(base, tuned.prior))
        print(f"{to_mean[0]:11.3f} nats  towards the mean of {count}, {to_mean[1]:.1%} wrong")
        print(f"{ours[0]:11.3f} nats  the prior, {ours[1]:.1%} wrong; {tuned.verdict}")
        bench.target(f"{count} checkpoints / towards the base", ours[0] / to_base[0], targets[0])
        bench.target(f"{count} checkpoints / towards the mean", ours[0] / to_mean[0], targets[1])


def streaming(bench: Bench) -> None:
    """From files that the system has cached, which is the hardest case for the ratio."""
    seconds = {}
    for count, layers in (16, 32), (16, 4), (16, 40), (160, 4):
        with tempfile.TemporaryDirectory(dir=bench.scratch) as scratch:
            base, files = _checkpoints(Path(scratch), count, layers, 1024 // bench.shrink or 1)
            seconds[count, layers] = _stream(bench, base, files, is_target=layers == 32)
    bench.target("ten times the weights", seconds[16, 40] / seconds[16, 4], 12)
    print(f"{seconds[160, 4] / seconds[16, 4]:11.2f}     ten times the checkpoints")


def _checkpoints(folder: Path, count: int, layers: int, rows: int) -> tuple[Path, list[Path]]:
    """Each layer takes 4 MiB. The moves share a mean and one direction."""
    base, mean, direction = torch.randn(3, layers, rows, 1024)
    files = [folder / f"{at}.safetensors" for at in range(count + 1)]
    for at, file in enumerate(files):
        move = mean + torch.randn(()) * direction + torch.randn_like(base)
        weights = base + 0.01 * move * (at > 0)
        save_file({f"layers.{x}.weight": weights[x].clone() for x in range(layers)}, file)
    return files[0], files[1:]


def _stream(bench: Bench, base: Path, files: list[Path], is_target: bool) -> float:
    def plain_read() -> None:
        room = bytearray(2**24)
        for path in files:
            with path.open("rb", buffering=0) as file:
                while file.readinto(room):
                    pass

    def tune() -> None:
        with tempfile.TemporaryDirectory(dir=base.parent) as run:
            tb.nn.tune(base, files, run=run, memory=200e6, device=bench.device)

    print(f"{len(files)} checkpoints of {base.stat().st_size / 2**20:.0f} MiB")
    taken = bench.time({"a plain read": plain_read, "nn.tune": tune}, rounds=3)
    extra = _extra_bytes(tune, torch.device("cpu")) if bench.device.type == "cpu" else None
    if extra is not None:
        bench.target("MB resident beyond start-up, with memory=200 MB", extra / 1e6, 200)
    if is_target:
        bench.target("nn.tune / a plain read", taken["nn.tune"] / taken["a plain read"], 8)
    return taken["nn.tune"]


def step(bench: Bench) -> None:
    """ResNet-18 with every weight moving, at rank 8, on 64 images."""
    base = resnet18().to(bench.device)
    weights = dict(base.named_parameters())
    past = [
        {k: x + 0.001 * (at + torch.randn_like(x)) for k, x in weights.items()} for at in range(9)
    ]
    adapted = tb.nn.Adapted(base, tb.nn.tune(base, past).prior)
    labels = torch.arange(64, device=bench.device)

    def stepper(model: nn.Module, images: Tensor) -> object:
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)

        def one_step() -> None:
            optimizer.zero_grad()
            loss = functional.cross_entropy(model(images), labels, reduction="sum")
            (loss + adapted.penalty() if model is adapted else loss).backward()
            optimizer.step()

        return one_step

    for side in 224, 32:
        images = torch.randn(64, 3, *[max(8, side // bench.shrink)] * 2, device=bench.device)
        work = {"plain": stepper(base, images), "Adapted": stepper(adapted, images)}
        taken = bench.time(work, rounds=5)
        bench.target(f"Adapted / plain, {side} × {side}", taken["Adapted"] / taken["plain"], 1.2)
