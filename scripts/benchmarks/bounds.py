"""Bounds on resident weights."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Normal, kl_divergence

import torchbounds as tb
from benchmarks import formulas
from benchmarks.families import BALL, STANDARDIZED, families, shaped
from benchmarks.timing import Bench

ROWS, FEATURES = 2**19, 256
FIVE = [
    tb.Gaussian(1.0),
    tb.StudentT(4.0, 1.0),
    tb.Laplace(1.0),
    tb.SpikeAndSlab(0.5, 1.0),
    tb.HierarchicalGaussian([1.0, 0.5]),
]


def bound(
    prior: tb.Prior, theta: Tensor, method: str, design: tb.Design = BALL
) -> Callable[[], Tensor]:
    rows = shaped(prior, theta)
    return lambda: tb.regret_bound(prior, rows, design, method=method).value


def closed(bench: Bench) -> None:
    theta = bench.weights(ROWS, FEATURES)
    work = {prior.family: bound(prior, theta, "closed") for prior in FIVE}
    deep = families(FEATURES)["hierarchical with groups"]
    work |= {"theta.sum()": theta.sum, "hierarchical with groups": bound(deep, theta, "closed")}
    taken = bench.time(work, rounds=31)
    for name in sorted(set(work) - {"theta.sum()"}):
        aim = 1.3 if name == "hierarchical" else 1.5
        bench.target(f"closed {name} / sum", taken[name] / taken["theta.sum()"], aim)


def peers(bench: Bench) -> None:
    theta = bench.weights(ROWS, FEATURES)
    phi = theta.new_tensor(FEATURES / (FEATURES + formulas.BUDGET)).sqrt()

    def with_distributions() -> Tensor:
        kl = kl_divergence(Normal(theta, phi), Normal(0 * phi, phi / phi)).sum(-1)
        return kl + formulas.BUDGET * phi**2 / 2

    eager = functools.partial(formulas.gaussian, torch)
    compiled = torch.compile(eager)
    work = {
        "Gaussian, torchbounds": bound(FIVE[0], theta, "exact"),
        "torch.distributions": with_distributions,
        "eager torch": lambda: eager(theta),
        "torch.compile": lambda: compiled(theta),
    }
    if bench.device.type == "cpu":
        work["NumPy"] = lambda: formulas.gaussian(np, theta.numpy())
    if jax := bench.jax():
        array, jitted = (
            jax.numpy.array(theta.cpu().numpy()),
            jax.jit(functools.partial(formulas.gaussian, jax.numpy)),
        )
        work["jax.jit"] = lambda: jitted(array).block_until_ready()
    bench.time(work, rounds=5, agree=True)


def exact(bench: Bench) -> None:
    theta = bench.weights(ROWS, FEATURES)
    eager = functools.partial(formulas.exact_laplace, torch, torch.erf)
    compiled = torch.compile(eager)
    work = {
        "Laplace, torchbounds": bound(tb.Laplace(1.0), theta, "exact"),
        "torch.compile": lambda: compiled(theta),
    }
    taken = bench.time(work, agree=True)
    ratio = taken["torch.compile"] / taken["Laplace, torchbounds"]
    bench.target("torch.compile / exact laplace", ratio, at_least=3)
    # Whatever runs just after these can take twice as long, so they are timed apart.
    blocks = theta.split(2**20 if theta.is_cuda else 1024)
    slow = {"eager torch, in blocks": lambda: torch.cat([eager(part) for part in blocks])}
    if jax := bench.jax():
        jitted = jax.jit(
            functools.partial(formulas.exact_laplace, jax.numpy, jax.scipy.special.erf)
        )
        array = jax.numpy.array(theta.cpu().numpy())
        slow["jax.jit"] = lambda: jitted(array).block_until_ready()
    bench.time({"torch.compile": work["torch.compile"], **slow}, rounds=1, agree=True)
    student = torch.compile(functools.partial(formulas.exact_student_t, torch))
    ours = {"Student-t, torchbounds": bound(FIVE[1], theta, "exact")}
    taken = bench.time(ours | {"torch.compile": lambda: student(theta)}, agree=True)
    ratio = taken["torch.compile"] / taken["Student-t, torchbounds"]
    bench.target("torch.compile / exact student-t", ratio, at_least=3)
    ours["Laplace, torchbounds"] = work["Laplace, torchbounds"]
    taken = bench.time(ours | {"theta.sum()": theta.sum})
    for name in ours:
        bench.target(f"exact {name.split(',')[0]} / sum", taken[name] / taken["theta.sum()"], 15)


def tight(bench: Bench) -> None:
    theta, design = bench.weights(2**16, FEATURES), STANDARDIZED
    limits = [(tb.Laplace(1.0), 10), (tb.SpikeAndSlab(0.5, 1.0), 10), (tb.Horseshoe(1.0), 50)]
    work = {f"tight {prior.family}": bound(prior, theta, "tight", design) for prior, _ in limits}
    work["exact laplace"] = bound(tb.Laplace(1.0), theta, "exact", design)
    work["exact laplace under the ball"] = bound(tb.Laplace(1.0), theta, "exact")
    work["tight laplace under the ball, 1/8 of the rows"] = bound(
        tb.Laplace(1.0), theta[::8], "tight"
    )
    uneven = tb.StudentT(4.0, torch.linspace(0.5, 2, FEATURES))
    work["exact student-t with a scale a feature, 1/8 of the rows"] = bound(
        uneven, theta[::8], "exact"
    )
    taken = bench.time(work, rounds=5)
    for prior, limit in limits:
        name = f"tight {prior.family}"
        bench.target(f"{name} / exact laplace", taken[name] / taken["exact laplace"], limit)
