"""Comparing a kernel with its reference on a few rows, before it is first trusted on a GPU.

No test can have seen every card, driver and Triton that a user may have. The check looks for a
kernel that was compiled wrongly, so its tolerance is far above any rounding.
"""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchbounds.kernels import dispatch, replay
from torchbounds.kernels.layout import Domain, Pattern
from torchbounds.kernels.runner import Pass, Runner
from torchbounds.kernels.trace import Trace
from torchbounds.numerics import records
from torchbounds.numerics.tensors import is_capturing

T = TypeVar("T")
CHECKED_DEVICES = ("cuda",)
_ROWS, _COLUMNS = 4, 4096
_IN_VALUES, _IN_GRADIENTS = 1e-3, 5e-2  # relative
_EACH_WEIGHT = 2e-4  # nats, twice what a float32 kernel may add to be safe
_passed: set[Hashable] = set()


def forward(trace: Trace, runner: Runner, leaves: Sequence[Any], inputs: Sequence[Tensor]) -> None:
    """Raise `CannotCompile` unless the forward kernels may be used."""
    if not _is_due(identity := _identity(runner.forward_pass)):
        return
    sample = _Sample(trace, runner, leaves, inputs)
    expected = _on_the_host(lambda: trace.reference(sample.leaves, *sample.host_inputs))
    for computed, true in zip(sample.outputs, expected, strict=True):
        _compare(trace.backend, computed, true, _IN_VALUES, _EACH_WEIGHT * sample.domain.columns)
    _passed.add(identity)


def backward(
    trace: Trace,
    runner: Runner,
    backward_pass: Pass,
    leaves: Sequence[Any],
    kept: Sequence[Tensor],
    upstream: Sequence[Tensor | None],
) -> None:
    """Raise `CannotCompile` unless the backward kernels may be used."""
    if not backward_pass.schedule.is_usable or not _is_due(identity := _identity(backward_pass)):
        return
    sample = _Sample(trace, runner, leaves, kept[: len(trace.inputs)])
    pairs = zip(upstream, runner.program.outputs, strict=True)
    seeds = [None if x is None else sample.cut(x, pattern) for x, pattern in pairs]
    small_pass = sample.runner.backward_pass(sample.kept, seeds)
    gradients = sample.runner.backward(small_pass, sample.kept, seeds)
    host_seeds = [None if x is None else x.cpu() for x in seeds]

    def reference() -> list[Tensor | None]:
        pairs = zip(sample.host_inputs, trace.needs, strict=True)
        inputs = [x.requires_grad_(need) for x, need in pairs]
        return replay.again(lambda *x: trace.reference(sample.leaves, *x), inputs, host_seeds)

    # A gradient whose terms cancel is only as exact as the sum that it is the gradient of.
    total = 0.0
    for output, seed in zip(sample.outputs, seeds, strict=True):
        if seed is not None:
            total += _size(output * seed) + _size(seed) * sample.domain.columns
    expected = _on_the_host(reference)
    for i, (computed, true) in enumerate(zip(gradients, expected, strict=True)):
        if computed is None or true is None:
            continue
        x = sample.host_inputs[i].detach()
        if trace.inputs[i].format.terms:
            # Rounding may move a weight to the next entry, which changes neither of these sums.
            computed, true = (
                torch.stack([g[0].sum(), (g * x).sum()]) for g in (computed.cpu(), true)
            )
            _compare(trace.backend, computed, true, _IN_GRADIENTS, _EACH_WEIGHT * total)
        elif _size(x) > 0:
            _compare(trace.backend, computed, true, _IN_GRADIENTS, _EACH_WEIGHT * total / _size(x))
    _passed.add(identity)


def written_by_hand(
    name: Hashable,
    kernel: Callable[..., Sequence[Tensor | None]],
    reference: Callable[..., Sequence[Tensor | None]],
    *inputs: Tensor | None,
) -> None:
    """Raise `CannotCompile` unless a kernel agrees with its reference on these few rows."""
    assert inputs[0] is not None
    if not _is_due(identity := (inputs[0].device, name)):
        return
    backend = dispatch.backend_for(inputs[0])
    host_inputs = [x if x is None else x.detach().cpu() for x in inputs]
    with dispatch.compiling(backend), torch.no_grad():
        results = kernel(*inputs)
    for computed, true in zip(results, _on_the_host(lambda: reference(*host_inputs)), strict=True):
        if computed is not None and true is not None:
            _compare(backend, computed, true, _IN_VALUES, 0.0)
    _passed.add(identity)


def _identity(checked: Pass) -> tuple[torch.device, Hashable]:
    return checked.schedule.domain.device, checked.schedule.kernels


def _is_due(identity: tuple[torch.device, Hashable]) -> bool:
    if identity[0].type not in CHECKED_DEVICES or identity in _passed:
        return False
    if is_capturing(identity[0]):
        raise dispatch.CannotCompile  # Nothing can be read now, so this call takes the reference.
    return True


def _on_the_host(reference: Callable[[], T]) -> T:
    def run() -> T:
        with dispatch.using("reference"), torch.no_grad():
            return reference()

    with ThreadPoolExecutor(1) as thread:  # which has none of the caller's modes and hooks
        return thread.submit(run).result()


class _Sample:
    """The first few rows and columns of a call, run by the very kernels that the call will use."""

    def __init__(
        self, trace: Trace, runner: Runner, leaves: Sequence[Any], inputs: Sequence[Tensor]
    ) -> None:
        self.domain = domain = _smaller(runner.domain)
        self.leaves = [
            records.Count(domain.number) if type(x) is records.Count else x for x in leaves
        ]
        few = [self.cut(x, pattern) for x, pattern in zip(inputs, trace.inputs, strict=True)]
        self.runner = Runner(runner.program, few, domain, tiled_for=runner.domain)
        self.outputs, self.kept = self.runner.forward(few)
        pairs = zip(few, trace.inputs, strict=True)
        self.host_inputs = [(x.double() if p.format.terms else x).cpu() for x, p in pairs]

    def cut(self, tensor: Tensor, pattern: Pattern) -> Tensor:
        if pattern.format.terms:
            return tensor.detach()
        return tensor.detach()[tuple(map(slice, self.domain.shape_of(pattern)))]


def _smaller(domain: Domain) -> Domain:
    longest = max(range(len(domain.batch)), key=domain.batch.__getitem__, default=None)
    batch = tuple(min(n, _ROWS) if i == longest else 1 for i, n in enumerate(domain.batch))
    columns = min(domain.columns, _COLUMNS + domain.columns % _COLUMNS)
    number = columns if domain.number == domain.columns else domain.number
    return Domain(batch, columns, number, domain.device, min(domain.settings, 2))


def _size(values: Tensor) -> float:
    """The root mean square, which a single weight on the other side of a kink hardly moves."""
    return float(values.detach().double().nan_to_num(0.0, 0.0, 0.0).square().mean().sqrt())


def _compare(
    backend: dispatch.Backend, computed: Tensor, true: Tensor, relative: float, absolute: float
) -> None:
    """Outside its range a kernel gives NaN or infinity on purpose, so only numbers are compared."""
    error = _size(computed.cpu().double() - true)
    if error > relative * _size(true) + absolute:
        cause = f"an error of {error:.3g} in results of about {_size(true):.3g}"
        raise dispatch.give_up(backend, "A kernel gives wrong results on this device", cause)
