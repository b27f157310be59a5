"""Checking the rows that a learner is given, before it learns anything from them."""

import torch
from torch import Tensor
from torch.distributions import constraints

from torchbounds.inference.online.model import Model
from torchbounds.numerics.tensors import broadcast_shape, readable

_LARGEST = 1e100


def common_tasks(
    given: dict[str, Tensor | None], known: tuple[int, ...], settled: bool
) -> tuple[int, ...]:
    """Shapes may broadcast, but not so as to make tasks that none of them has."""
    shapes = {name: tuple(value.shape) for name, value in given.items() if value is not None}
    tasks = broadcast_shape(
        {f"{name}'s tasks": x for name, x in shapes.items()} | {"so far": known}
    )
    if broadcast_shape(dict(shapes)) not in shapes.values() or (settled and tasks != known):
        listed = ", ".join(f"{shape} in {name}" for name, shape in shapes.items())
        raise ValueError(
            f"update takes one row a task, x (…, n) and y (…); got the tasks {listed}"
            + (f", and so far {known}" if settled else "")
        )
    return tasks


def valid_rows(
    model: Model, x: Tensor, y: Tensor, offset: Tensor | None, check: bool
) -> Tensor | None:
    """Which tasks' rows can be used, or None once all are known to be."""
    support, refusal = model.likelihood._support, f"is not a {model.likelihood.name} target"
    if model.classes:
        support = constraints.integer_interval(0, model.classes - 1)
        refusal = f"is not a class from 0 to {model.classes - 1}"
    sizes = {"x": x.abs().amax(-1), "y": y} | ({} if offset is None else {"offset": offset})
    tests = [(name, v, v.abs() < _LARGEST, "is not a usable number") for name, v in sizes.items()]
    tests.append(("y", y, support.check(y), refusal))
    valid = torch.stack(torch.broadcast_tensors(*(passed for _, _, passed, _ in tests))).all(0)
    if not check or readable(valid) is None:
        return valid
    if valid.all():
        return None
    name, values, passed, problem = next(test for test in tests if not test[2].all())
    task = tuple((~passed).nonzero()[0].tolist())
    place = f" of task {task[0] if len(task) == 1 else task}" if task else ""
    raise ValueError(f"{name}{place} has {values[task].item():g}, which {problem}")
