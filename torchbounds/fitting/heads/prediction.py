"""Solving new episodes under a prior, each in the space of its own rows."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchbounds.fitting.heads.episodes import Episodes, padded
from torchbounds.fitting.heads.mode import Labels, find_mode, laplace_covariances
from torchbounds.inference.online.observations import class_log_probs

_ENTRIES = 2**22  # in the largest array of one batch
_MOST_AVERAGED = 2**27  # classes × given rows², in one task


class _Solved(NamedTuple):
    tasks: np.ndarray  # (B,)
    columns: Tensor  # (B, K), their classes among all
    basis: Tensor  # (B, 1 + n, r), orthonormal, for the span of their mapped rows
    inputs: Tensor  # (B, m, r)
    mode: Tensor  # (B, K, r)
    chances: Tensor  # (B, K, m)


def modes(scale_tril: Tensor, given: Episodes) -> Tensor:
    """Each task's most probable head, (tasks, K, 1 + n). A class that it lacks has intercept −∞."""
    shape = len(given.lengths), len(given.labels.categories), len(scale_tril)
    heads = scale_tril.new_zeros(shape)
    heads[..., 0] = -torch.inf
    for solved in _solve(scale_tril, given, 0 * given.lengths):
        tasks = torch.as_tensor(solved.tasks, device=heads.device).unsqueeze(-1)
        heads[tasks, solved.columns] = solved.mode @ solved.basis.mT @ scale_tril.T
    return heads


def chances(
    scale_tril: Tensor, given: Episodes, x: np.ndarray, task: np.ndarray, temperature: float
) -> Tensor:
    """The probability (rows, K) of each class, for inputs that belong to these of the tasks.

    Laplace's covariance is multiplied by the temperature, so 0 gives the mode's prediction.
    """
    point = not temperature
    counts = np.bincount(task, minlength=len(given.lengths))
    spans = np.split(np.argsort(task, kind="stable"), np.cumsum(counts)[:-1])
    probabilities = scale_tril.new_zeros(
        len(x) + 1, len(given.labels.categories)
    )  # The last is padding.
    for solved in _solve(scale_tril, given, counts, averaged=not point):
        rows, (count, classes, seen) = (
            padded([spans[t] for t in solved.tasks]),
            solved.chances.shape,
        )
        spread = None if point else laplace_covariances(solved.inputs, solved.chances)
        a_row = len(scale_tril) + (0 if point else classes * max(seen, classes))
        for part in np.array_split(rows, 1 + count * rows.shape[1] * a_row // _ENTRIES, 1):
            mapped = _mapped(scale_tril, x, part)
            inside = mapped @ solved.basis
            logits = inside @ solved.mode.mT
            if spread is None:
                each = logits.softmax(-1)
            else:
                covariance = temperature * spread(inside, mapped.square().sum(-1))
                each = class_log_probs(logits, covariance).exp()
            at = torch.as_tensor(part, device=probabilities.device).unsqueeze(-1)
            probabilities[at, solved.columns.unsqueeze(1)] = each
    return probabilities[:-1]


def _mapped(scale_tril: Tensor, x: np.ndarray, rows: np.ndarray) -> Tensor:
    """[1, x] L, on which the weights are N(0, I). The row −1 is all zeros."""
    inputs, present = (torch.as_tensor(a, device=scale_tril.device) for a in (x[rows], rows >= 0))
    return (scale_tril[0] + inputs @ scale_tril[1:]) * present.unsqueeze(-1)


def _solve(
    scale_tril: Tensor, given: Episodes, asked: np.ndarray, averaged: bool = False
) -> Iterator[_Solved]:
    """In batches of tasks with as many classes, and about as many rows given and asked."""
    device, codes = scale_tril.device, given.labels.codes
    classes, numbers = zip(
        *(np.unique(codes[rows], return_inverse=True) for rows in given.spans), strict=True
    )
    counts = np.array(list(map(len, classes)))
    squares = averaged * counts * given.lengths**2
    if squares.max() > _MOST_AVERAGED:
        raise ValueError(
            f"a task has {given.lengths[squares.argmax()]:,} given rows, too many to average over "
            f"its posterior: the limit on classes × rows² is {_MOST_AVERAGED:,}. Use point=True"
        )
    kinds = pd.DataFrame({"classes": counts, "given": np.frexp(given.lengths)[1]})
    kinds["asked"] = np.frexp(asked)[1]
    costs = given.lengths * len(scale_tril) + squares
    for alike in kinds.groupby(list(kinds)).indices.values():
        if asked.any() and not asked[alike].any():
            continue
        for tasks in np.array_split(alike, min(len(alike), 1 + costs[alike].sum() // _ENTRIES)):
            mapped = _mapped(scale_tril, given.x, padded([given.spans[t] for t in tasks]))
            basis, upper = torch.linalg.qr(mapped.mT)
            own = torch.as_tensor(padded([numbers[t] for t in tasks]), device=device)
            columns = torch.as_tensor(padded([classes[t] for t in tasks]), device=device)
            labels = Labels(own, torch.as_tensor(counts[tasks], device=device), columns.shape[1])
            mode = find_mode(upper.mT, labels)
            yield _Solved(tasks, columns, basis, upper.mT, mode, labels.chances(mode @ upper))
