"""A prior for few-shot heads beside simple rivals, on classes that it has never seen."""

import time
from typing import NamedTuple

import numpy as np
import torch

import torchbounds as tb
from benchmarks.timing import Bench
from torchbounds.fitting.heads.episodes import Episodes
from torchbounds.fitting.heads.prediction import chances

WAYS, SHOTS = 5, 4


class Scores(NamedTuple):
    log_loss: float
    accuracy: float


def _episodes(
    x: np.ndarray, y: np.ndarray, labels: np.ndarray, count: int, seed: int
) -> np.ndarray:
    """(episodes, ways, rows, features)"""
    random, rows = np.random.default_rng(seed), {c: np.flatnonzero(y == c) for c in labels}
    ways = (random.choice(labels, WAYS, replace=False) for _ in range(count))
    return x[np.array([[random.choice(rows[c], 2 * SHOTS, False) for c in some] for some in ways])]


def _tasks(episodes: np.ndarray) -> tb.Tasks:
    task, label, _ = np.indices(episodes.shape[:3]).reshape(3, -1)
    return tb.Tasks.from_arrays(episodes.reshape(len(task), -1), label, task)


def _scores(found: torch.Tensor) -> Scores:
    found = found.cpu().view(-1, WAYS, SHOTS, WAYS)
    right = found.argmax(-1) == torch.arange(WAYS)[:, None]
    return Scores(-found.diagonal(dim1=1, dim2=3).log().mean().item(), right.double().mean().item())


def _best_isotropic(new: np.ndarray, center: np.ndarray) -> Scores:
    """Its scale and its intercept's are chosen on the new episodes themselves, to its advantage."""
    rows = (new - center).reshape(len(new), -1, new.shape[-1])
    rows = np.linalg.qr(rows.swapaxes(1, 2), "r").swapaxes(1, 2)  # It sees only inner products.
    rows = rows.reshape(*new.shape[:3], -1) / np.sqrt((rows**2).sum(-1).mean())
    given, asked = (Episodes.of(_tasks(part)) for part in np.split(rows, 2, 2))
    factors = (
        scale * torch.tensor([intercept, *[1.0] * rows.shape[-1]], dtype=torch.float64).diag()
        for scale in np.logspace(-1, 6, 15)
        for intercept in (0.1, 1.0)
    )
    return min(_scores(chances(factor, given, asked.x, asked.task, 0.0)) for factor in factors)


def _best_whitened(new: np.ndarray, classes: list[np.ndarray]) -> Scores:
    """Logistic regression after whitening by the scatter within classes, at its best shrinkage."""
    center = np.concatenate(classes).mean(0)
    within = np.concatenate([rows - rows.mean(0) for rows in classes])
    values, axes = np.linalg.eigh(within.T @ within)
    rows, shrunk = (new - center) @ axes, values + np.logspace(-3, 1, 9)[:, None] * values.mean()
    return min(_best_isotropic(rows / np.sqrt(variances), 0 * center) for variances in shrunk)


def against_isotropic(
    x: np.ndarray,
    y: np.ndarray,
    device: torch.device,
    count: int = 200,
    seed: int = 0,
    whiten: bool = False,
) -> tuple[float, float]:
    """The ratio of log-losses, and the seconds to fit. A third of the classes are held out."""
    labels = np.random.default_rng(seed).permutation(np.unique(y))
    held, seen = np.split(labels, [len(labels) // 3])
    past, new = _episodes(x, y, seen, count, seed), _episodes(x, y, held, count, seed)
    began = time.perf_counter()
    fitted = tb.fit(_tasks(past), "softmax", exchangeable=True, device=device)
    seconds, (given, asked) = time.perf_counter() - began, map(_tasks, np.split(new, 2, 2))
    found = {
        "fitted, mode": _scores(fitted.predict(asked, given, point=True, device=device).mean),
        "fitted, averaged": _scores(fitted.predict(asked, given, device=device).mean),
        "isotropic, mode": _best_isotropic(new.astype(float), past.mean((0, 1, 2))),
    }
    if whiten:
        classes = [x[y == label].astype(float) for label in seen]
        found["whitened, mode"] = rival = _best_whitened(new.astype(float), classes)
        ratio = found["fitted, mode"].log_loss / rival.log_loss
        print(f"{ratio:11.3f}     times the whitened log-loss")
    for name, (log_loss, accuracy) in found.items():
        print(f"{log_loss:11.3f}     nats a row and {accuracy:.1%} right: {name}")
    return found["fitted, mode"].log_loss / found["isotropic, mode"].log_loss, seconds


def synthetic(bench: Bench) -> None:
    random, y = np.random.default_rng(0), np.arange(75).repeat(35)

    def rows(features: int) -> np.ndarray:
        means = 1.3 * features**-0.25 * random.normal(size=(75, features))
        return means[y] + random.normal(size=(len(y), features))

    nuisance = random.normal(size=(len(y), 10)) @ random.normal(size=(10, 768)) / 3
    sets = {
        "768 features with nothing to gain": (rows(768), 1.1),
        "4,096 features with nothing to gain": (rows(4096), 1.1),
        "768 features with 10 nuisance directions": (rows(768) + nuisance, 0.55),
        "256 features in unequal units": (rows(256) * np.logspace(-2, 2, 256) + 1000, 0.55),
    }
    for name, (x, most) in sets.items():
        ratio, seconds = against_isotropic(x, y, bench.device, max(10, 200 // bench.shrink))
        bench.target(f"log-loss / isotropic, {name}", ratio, most)
        if name.startswith("768"):
            bench.target(f"seconds to fit {name}", seconds, 15)
        else:
            print(f"{seconds:11.2f}     seconds to fit")
