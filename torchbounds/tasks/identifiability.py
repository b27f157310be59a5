"""Spreads that no amount of rows like these could determine, whatever the search returned."""

import itertools

import numpy as np
import torch

from torchbounds.io.names import listed
from torchbounds.tasks.dataset import Dataset

_MOST_VARYING = 8  # features, beyond which the spreads are not checked against one another
_NOTHING = 1e-9  # a share of the information that is only rounding


def about_spreads(dataset: Dataset) -> list[str]:
    """Warnings for a model with levels of Gaussian-like spreads."""
    warnings = _absorbed_by_shared_effects(dataset)
    if not warnings and dataset.encoding.formula:
        warnings = _confounded(dataset)
    return warnings


def _task_grams(dataset: Dataset, features: list[int]) -> np.ndarray:
    return torch.cat([batch.data.grams(features) for batch in dataset.batches]).cpu().numpy()


def _by_node(dataset: Dataset, level: int, values: np.ndarray) -> np.ndarray:
    """The sums of the tasks' values within each group of a level."""
    owners = np.unique(dataset.nodes[level, dataset.chosen], return_inverse=True)[1]
    sums = np.zeros((owners.max() + 1, *values.shape[1:]))
    np.add.at(sums, owners, values)
    return sums


def _absorbed_by_shared_effects(dataset: Dataset) -> list[str]:
    """If the shared effects can give each group its own weight, no spread is left to measure."""
    encoding, shared, warnings = dataset.encoding, dataset.encoding.effects.shared, []
    for level, (name, blocks) in enumerate(
        zip(encoding.task, encoding.effects.blocks, strict=True)
    ):
        if dataset.node_counts[level] > len(shared):
            continue
        grams = _by_node(dataset, level, _task_grams(dataset, list(range(len(encoding.scale)))))
        inverse = np.linalg.pinv(grams.sum(0)[np.ix_(shared, shared)], 1e-12, hermitian=True)
        absorbed = []
        for at in itertools.chain(*blocks):
            overlap, whole = grams[:, at, shared], grams[:, at, at].sum()
            if whole > 0 and whole - (overlap @ inverse * overlap).sum() < _NOTHING * whole:
                absorbed.append(encoding.features[at])
        if absorbed:
            cause = "the shared effects already give each group its own"
            warnings.append(
                f"the data cannot identify the spread of {listed(absorbed)} by {name!r}: "
                f"{'there is only one group' if len(grams) == 1 else cause}. That spread and "
                "the standard errors that depend on it are arbitrary"
            )
    return warnings


def _confounded(dataset: Dataset) -> list[str]:
    """Whether some change of the spreads and the noise leaves the rows' covariance as it is.

    That covariance is linear in the variances, so this is a test of linear dependence, made on
    the inner products of their terms.
    """
    encoding, varying = dataset.encoding, dataset.encoding.effects.varying
    if len(varying) > _MOST_VARYING:
        return []
    terms = [
        (level, varying.index(a), varying.index(b))
        for level, blocks in enumerate(encoding.effects.blocks)
        for block in blocks
        for a, b in itertools.combinations_with_replacement(block, 2)
    ]
    levels, first, second = np.array(terms).T
    grams, products = _task_grams(dataset, varying), np.zeros((len(terms) + 1,) * 2)
    for level in range(dataset.depth):
        own = _by_node(dataset, level, grams).reshape(-1, len(varying) ** 2)
        fourth = (own.T @ own).reshape((len(varying),) * 4)
        a, b, c, d = first[:, None], second[:, None], first, second
        inner = np.maximum.outer(levels, levels) == level
        products[:-1, :-1] += inner * (fourth[a, c, b, d] + fourth[a, d, b, c]) / 2
    products[-1, :-1] = products[:-1, -1] = grams.sum(0)[first, second]
    products[-1, -1] = dataset.lengths.sum()
    labels = [
        f"the spread of {encoding.features[varying[a]]!r} by {encoding.task[level]!r}"
        for level, a, _ in terms
    ]
    exposure = dataset.tasks._exposure
    one_trial = exposure is None or bool((exposure.weight[dataset.tasks._order] == 1).all())
    # One yes or no has a latent noise, which a spread of single rows only rescales.
    has_noise = encoding.has_noise or (encoding.distribution._is_one_choice and one_trial)
    used = np.r_[products.diagonal()[:-1] > 0, has_noise]
    sizes = np.sqrt(products.diagonal()[used])
    values, vectors = np.linalg.eigh(products[np.ix_(used, used)] / np.outer(sizes, sizes))
    tied = np.abs(vectors[:, values < _NOTHING]).max(1, initial=0) > 1e-4
    names = list(dict.fromkeys(np.array([*labels, "the noise"])[used][tied]))
    if not names:
        return []
    return [
        f"the data cannot identify {' and '.join(names)} apart: other values fit equally well. "
        "Let fewer terms vary, or use more rows for each group"
    ]
