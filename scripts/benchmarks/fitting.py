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
