"""`fit` and `compare` where they are slowest, and the correlated Gaussians, in reads."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import torchbounds as tb
from benchmarks.bounds import FEATURES, ROWS, bound
from benchmarks.timing import Bench


def simulated(lengths: np.ndarray, features: int, likelihood: str) -> tb.Tasks:
    random, task = np.random.default_rng(0), np.repeat(np.arange(len(lengths)), lengths)
    x = random.normal(size=(len(task), features))
    weights = random.normal(0.3, 0.5, (len(lengths), features + 1))
    eta = weights[task, 0] + (x * weights[task, 1:]).sum(1)
    y = random.normal(eta) if likelihood == "linear" else random.logistic(eta) > 0
    return tb.Tasks.from_arrays(x, y * 1.0, task)


def jobs(bench: Bench) -> dict[str, Callable[[], Any]]:
    def job(
        work: Callable[..., Any], lengths: list[int], features: int, likelihood: str, **options: Any
    ) -> Callable[[], Any]:
        tasks = simulated(np.array(lengths), features, likelihood)
        return functools.partial(work, tasks, likelihood, device=bench.device, **options)

    def some(count: int) -> int:
        return max(count // bench.shrink, 8)

    many, explicit = [10] * some(100_000), {"covariance": "full", "noise": "pooled"}
    return {
        "40 tasks × 300 rows × 200 features": job(tb.fit, [300] * 40, some(200), "linear"),
        "a logistic task of 200,000 rows among 2,000": job(
            tb.fit, [some(200_000), *[3] * some(2000)], 4, "logistic"
        ),
        "compare on 20,000 logistic tasks": job(tb.compare, [10] * some(20_000), 4, "logistic"),
        "100,000 linear tasks": job(tb.fit, many, 7, "linear"),
        "100,000 linear tasks, the model given": job(tb.fit, many, 7, "linear", **explicit),
    }


def fits(bench: Bench) -> None:
    theta = bench.weights(ROWS, FEATURES)
    read = bench.time({"theta.sum()": theta.sum}, rounds=15)["theta.sum()"]
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        for name, seconds in bench.time(jobs(bench), rounds=1).items():
            bench.target(f"{name}, in reads", seconds / read, 1000)


def coverage(bench: Bench) -> None:
    """How often 95% intervals hold the tasks' true weights, when the tasks are few."""
    random, errors = np.random.default_rng(0), np.array([[15.0, 10, 16, 11, 9, 11, 10, 18]]).T

    def estimates() -> tuple[tb.Tasks, np.ndarray]:
        truth = random.normal(8, 5, (8, 1))
        seen = random.normal(truth, errors)
        return tb.Tasks.from_coefficients(seen, standard_errors=errors), truth

    def slopes(likelihood: str) -> tuple[tb.Tasks, np.ndarray]:
        task, x, truth = (
            np.arange(150) // 15,
            random.normal(1, 1, 150),
            random.normal(0, 0.3, (10, 2)),
        )
        eta = truth[task, 0] + truth[task, 1] * x
        y = random.normal(eta) if likelihood == "linear" else random.logistic(eta) > 0
        return tb.Tasks.from_formula("y ~ x + (x | g)", {"y": y * 1.0, "x": x, "g": task}), truth

    cases = {
        "eight estimates": (estimates, "linear"),
        "ten linear tasks with slopes": (functools.partial(slopes, "linear"), "linear"),
        "ten logistic tasks with slopes": (functools.partial(slopes, "logistic"), "logistic"),
    }
    for name, (simulate, likelihood) in cases.items():
        held, widths = [], []
        for _ in range(max(2, (200 if simulate is estimates else 40) // bench.shrink)):
            tasks, truth = simulate()
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                low, high = tb.fit(tasks, likelihood, fallback=0).posterior(tasks).interval()
            held.append((low.numpy() < truth) & (truth < high.numpy()))
            widths.append((high - low).numpy())
        bench.target(f"coverage, {name}", np.mean(held), at_least=0.9)
        if simulate is estimates:
            bench.target("their width / each task's own", np.mean(widths / (3.92 * errors)), 0.8)


def correlated(bench: Bench) -> None:
    theta, wide = bench.weights(ROWS, FEATURES), bench.weights(256, 20_000)
    low_rank = tb.LowRankGaussian(torch.randn(20_000, 16), 1.0).to(bench.device)
    lower = torch.eye(2000) + torch.randn(2000, 2000).tril(-1) / 100
    dense = tb.MultivariateGaussian(lower).to(bench.device)
    work = {
        "low rank, n = 20,000": bound(low_rank, wide, "exact"),
        "dense, n = 2,000": bound(dense, wide[:, :2000].contiguous(), "exact"),
    }
    taken = bench.time(work | {"theta.sum()": theta.sum})
    bench.target("rank 16, in reads", taken["low rank, n = 20,000"] / taken["theta.sum()"], 20)
