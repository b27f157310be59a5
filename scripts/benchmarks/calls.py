"""The shape of one call, and the KL of a network's layer."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributions import Normal

import torchbounds as tb
from benchmarks.counting import counting
from benchmarks.families import PLAIN_DESIGNS, families, layer, shaped
from benchmarks.timing import Bench

LAYER_AIMS = {"gaussian": 0.5, "laplace": 1, "student-t": 3, "horseshoe": 5, "scale-mixture": 5}


def _calls(bench: Bench) -> dict[str, tuple[Callable[..., tb.Bound], Tensor]]:
    theta = bench.weights(4096, 256)
    return {
        f"{name}, {kind}": (
            functools.partial(
                tb.regret_bound, prior.to(bench.device), design=design, method=method
            ),
            shaped(prior, theta),
        )
        for name, prior in families(256).items()
        for kind, (design, method) in PLAIN_DESIGNS.items()
    }


def operations(bench: Bench) -> None:
    most = [0, 0, 0]
    for name, (bound, theta) in _calls(bench).items():
        bench.time({name: functools.partial(bound, theta)}, rounds=3)
        with counting(bench.device.type) as checked:
            bound(theta)
        with counting(bench.device.type) as unchecked:
            bound(theta, check=False)
        found = len(checked.operations), len(checked.reads), len(unchecked.reads)
        print("{:11} operations; reads: {}, and {} with check=False".format(*found))
        most = list(map(max, most, found))
    bench.target("most operations", most[0], 40)
    bench.target("most reads", most[1], 1)
    bench.target("most reads with check=False", most[2], 0)


def compiled(bench: Bench) -> None:
    ratios = []
    for name, (bound, theta) in _calls(bench).items():
        if name.endswith("ball"):
            torch.compiler.reset()
            value = functools.partial(_value, bound)
            work = {name: value, "compiled": torch.compile(value, fullgraph=True)}
            eager, whole = bench.time(
                {key: functools.partial(f, theta) for key, f in work.items()}, 15, agree=True
            ).values()
            ratios.append(whole / eager)
    bench.target("slowest compiled / eager", max(ratios), 1.1)


def _value(bound: Callable[..., tb.Bound], theta: Tensor) -> Tensor:
    return bound(theta).value


def layer_kl(bench: Bench) -> None:
    """Forward and backward. On a GPU, also as CUDA graphs, which leave out the host's time."""
    sizes = [(1024, 1024)] + [(8192, 8192)] * (bench.device.type == "cuda")
    for rows, columns in sizes:
        shape = max(8, rows // bench.shrink), columns
        inputs = [x.to(bench.device).requires_grad_() for x in layer(shape)]
        priors = {name: prior.to(bench.device) for name, prior in families(columns).items()}
        kls = {"torch.distributions": functools.partial(_peer, inputs[0].new_ones(()))} | {
            name: functools.partial(_ours, prior)
            for name, prior in priors.items()
            if "feature" not in name and not name.endswith("-gaussian")
        }
        work = {name: functools.partial(_step, kl, inputs) for name, kl in kls.items()}
        _against_the_peer(bench, work, f"{rows} × {columns}")
        if bench.device.type == "cuda" and rows == 1024:
            graphs = {name: _captured(step) for name, step in work.items()}
            _against_the_peer(bench, graphs, f"{rows} × {columns} in a CUDA graph")


def _peer(one: Tensor, mean: Tensor, deviation: Tensor) -> Tensor:
    unchecked = functools.partial(Normal, validate_args=False)
    return torch.distributions.kl_divergence(unchecked(mean, deviation), unchecked(0 * one, one))


def _ours(prior: tb.Prior, *inputs: Tensor) -> Tensor:
    return tb.kl_divergence(prior, *(shaped(prior, x) for x in inputs), check=False)


def _step(kl: Callable[..., Tensor], inputs: list[Tensor]) -> None:
    torch.autograd.grad(kl(*inputs).sum(), inputs)


def _captured(step: Callable[[], None]) -> Callable[[], None]:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph.replay


def _against_the_peer(bench: Bench, work: dict[str, Callable[[], None]], label: str) -> None:
    taken = bench.time(work, rounds=15)
    for name, aim in LAYER_AIMS.items():
        ratio = taken[name] / taken["torch.distributions"]
        bench.target(f"{name} KL / torch.distributions, {label}", ratio, aim)
