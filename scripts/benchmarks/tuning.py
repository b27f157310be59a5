"""Tuning to convergence, in reads: the time of `theta.sum()` on the large θ."""

import functools
import importlib.resources
import warnings

import numpy as np
import torch
from torch import Tensor

import torchbounds as tb
from benchmarks.bounds import FEATURES, ROWS, bound
from benchmarks.families import BALL, STANDARDIZED, families, shaped
from benchmarks.timing import Bench


def _heavy_tailed(bench: Bench, rows: int, features: int) -> Tensor:
    return tb.StudentT(5.0, 0.7).to(bench.device, torch.float32).sample((rows, features))


def _converged(prior: tb.Prior, theta: Tensor, design: tb.Design, method: str) -> None:
    """A boundary is an answer too, but running out of steps is not."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        tuned = tb.tune(prior, shaped(prior, theta), design, method=method)
    assert tuned.converged or tuned.boundary, tuned.message


def large(bench: Bench) -> None:
    theta, priors = _heavy_tailed(bench, ROWS // bench.shrink, FEATURES), families(FEATURES)
    each = tb.Gaussian(torch.ones(FEATURES), torch.zeros(FEATURES))
    jobs = {
        "student-t": (priors["student-t"], BALL, "exact", 3),
        "gaussian with loc and scale per feature": (each, BALL, "exact", 5),
        "standardized horseshoe": (priors["horseshoe"], STANDARDIZED, "tight", 25),
        "standardized scale-mixture": (priors["scale-mixture"], STANDARDIZED, "tight", 25),
    }
    work = {
        name: functools.partial(_converged, prior, theta, design, method)
        for name, (prior, design, method, _) in jobs.items()
    }
    work["one exact laplace"] = bound(priors["laplace"], theta, "exact")
    work["laplace"] = functools.partial(_converged, priors["laplace"], theta, BALL, "exact")
    taken = bench.time(work | {"theta.sum()": theta.sum}, rounds=5)
    for name, job in jobs.items():
        bench.target(f"tuning {name}, in reads", taken[name] / taken["theta.sum()"], job[-1])
    ratio = taken["laplace"] / taken["one exact laplace"]
    bench.target("tuning laplace / one evaluation", ratio, 8)


def small(bench: Bench) -> None:
    theta = bench.weights(ROWS, FEATURES)
    read = bench.time({"theta.sum()": theta.sum}, rounds=15)["theta.sum()"]
    example = np.load(importlib.resources.files("torchbounds.examples") / "digit_weights.npy")
    tables = {
        "the example": torch.from_numpy(example).to(bench.device),
        "2000 × 16": _heavy_tailed(bench, 2000, 16),
    }
    questions = {
        "closed ball": (BALL, "closed"),
        "exact ball": (BALL, "exact"),
        "tight ball": (BALL, "tight"),
        "tight standardized": (STANDARDIZED, "tight"),
    }
    for source, rows in tables.items():
        for name, prior in families(rows.shape[1]).items():
            work = {
                f"{name}, {label}": functools.partial(_converged, prior, rows, *question)
                for label, question in questions.items()
            }
            slowest = max(bench.time(work, rounds=1).values())
            bench.target(f"tuning {name} on {source}, in reads", slowest / read, 100)
