"""Reasons to doubt a fit, each naming the columns or tasks that it concerns."""

import collections
import itertools
import math

import numpy as np
import pandas as pd
import torch

from torchbounds.data.encoding import constant_within_tasks
from torchbounds.fitting.regression.dataset import Dataset, on_one_vector
from torchbounds.fitting.regression.mixed_model import MixedModel
from torchbounds.fitting.regression.whitening import identified
from torchbounds.inference.population import GaussianPrior
from torchbounds.io.names import listed
from torchbounds.io.tables.labels import loosely

_COLLAPSED = 0.01  # of the error with which one task could measure the weight
_FEW = 5
_FAR_ABOVE = 25.0  # times the median task
_MOST_VARYING = 8  # features, beyond which the spreads are not checked against one another
_NOTHING = 1e-9  # a share of the information that is only rounding


def about_table(dataset: Dataset) -> list[str]:
    return [
        *dataset.tasks.warnings,
        *_about_labels(dataset),
        *_about_features(dataset),
        *_about_nesting(dataset),
        *_about_classes(dataset),
    ]


def _about_classes(dataset: Dataset) -> list[str]:
    if dataset.targets is None or not (classes := dataset.encoding.classes):
        return []
    seen = set(np.unique(dataset.targets[dataset.tasks._order]).tolist())
    if not (absent := [name for at, name in enumerate(classes) if at not in seen]):
        return []
    return [
        f"no row has the declared classes {listed(absent)}, so their fitted probability tends to "
        "0; if they cannot occur, remove them from the column's categories"
    ]


def _about_nesting(dataset: Dataset) -> list[str]:
    tasks, encoding, doubts = dataset.tasks, dataset.encoding, []
    for depth in range(1, 0 if encoding.formula else len(tasks.task)):
        firsts = np.unique(tasks._nodes[depth], return_index=True)[1]
        labels = pd.Series(tasks._labels[depth][firsts])
        if labels.duplicated(keep=False).mean() > 0.5:
            outer, inner = tasks.task[depth - 1 : depth + 1]
            doubts.append(
                f"{outer!r} and {inner!r} look crossed: the same labels of {inner!r} recur under "
                f"several of {outer!r}. They are fitted as nested, so each pair is a task of its "
                "own. For crossed factors, use lme4"
            )
    varying = {name for at in encoding.effects.varying for name, _ in encoding.products[at]}
    open_to_doubt = encoding.target and not encoding.formula and dataset.lengths.max() > 1
    if open_to_doubt and (constant := [x for x in constant_within_tasks(tasks) if x in varying]):
        doubts.append(
            f"constant within every task, yet given a slope for each: {listed(constant)}. No "
            "task can tell that from its intercept; a formula can make the effect shared"
        )
    return doubts


def _about_labels(dataset: Dataset) -> list[str]:
    """Labels are kept as typed, so a slip of case or a leading zero makes a new one."""
    tasks, encoding, doubts = dataset.tasks, dataset.encoding, []
    labelled = {**encoding.categories, encoding.target or "": encoding.classes}
    if any(level.dtype.kind in "OU" for level in tasks._labels):
        labelled["/".join(tasks.task)] = tasks.names
    for column, labels in labelled.items():
        spellings = collections.defaultdict(list)
        for label in labels or ():
            spellings[loosely(label)].append(label)
        if alike := [label for same in spellings.values() if len(same) > 1 for label in same]:
            doubts.append(f"{column!r} has labels that look alike but count apart: {listed(alike)}")
    return doubts


def _about_features(dataset: Dataset) -> list[str]:
    encoding, gram, doubts = dataset.encoding, dataset.gram, []
    if encoding.target is None:
        return []
    names, varies = np.array(encoding.features, dtype=object), gram.diagonal() > 0
    single = [name for name, levels in encoding.categories.items() if levels and len(levels) == 1]
    if constant := [*names[~varies], *single]:
        doubts.append(
            f"constant in every row: {listed(constant)}. The intercept covers that already, so "
            "the tasks say nothing of its weight"
        )
    unseen = dataset.directions([at for at in encoding.effects.shared if varies[at]])[1]
    tied = np.abs(unseen).max(1, initial=0) > 1e-4
    if tied.any():
        doubts.append(
            f"collinear: {listed(list(names[tied]))}. Only their combined effect is learned"
        )
    return doubts


def about_fit(dataset: Dataset, model: MixedModel, means: np.ndarray) -> list[str]:
    """`means` holds the chosen tasks' encoded posterior means."""
    (loc, covariances), noise = model.moments, model.population.noise
    encoding, doubts = dataset.encoding, []
    gram = np.kron(np.eye(encoding.predictors), dataset.gram)
    names = encoding.weight_names
    precision = gram.diagonal() * dataset.lengths.mean() / noise.level**2
    basis = identified(dataset)
    seen = basis @ np.linalg.pinv(basis)
    varied = False
    limited = np.minimum(covariances, 1e100)
    for level, covariance, varies in zip(encoding.levels, limited, model.varies, strict=True):
        variances = (
            (seen @ covariance @ seen).diagonal() if encoding.classes else covariance.diagonal()
        )
        collapsed = (variances * precision < _COLLAPSED**2) & (precision > 0) & varies
        varied |= bool((~collapsed & (precision > 0) & varies).any())
        if collapsed.any():
            doubts.append(
                f"the scale collapsed to 0 for {listed([names[i] for i in collapsed.nonzero()[0]])}"
                f": the weight does not seem to vary by {level!r}, and a new task cannot move it"
            )
    shifts = means - loc
    # Each task's amount, and the degrees of freedom by which chance scatters it.
    amounts = {"rows, so they count most": (dataset.lengths.astype(float), math.inf)}
    # Heavy tails are there to allow for such tasks.
    if varied and GaussianPrior.of(on_one_vector(model.population, encoding), encoding.size):
        squares = (shifts @ gram * shifts).sum(1)
        amounts["spread between tasks, so they decide the prior's scale"] = squares, 1.0
    unidentified = _about_spreads(dataset) if model.is_whitened else []
    if encoding.has_noise and dataset.lengths.max() == 1 and not unidentified:
        doubts.append("every task has one row, so the noise cannot be told from the tasks' spread")
    if encoding.has_noise:
        leftover, spare = dataset.leftovers, dataset.lengths - encoding.size
        if not noise.spread:
            residuals = leftover * (spare > 0), float(max(np.median(spare), 1))
            amounts["squared residuals, so they decide the pooled noise"] = residuals
        elif (exact := (spare > 2) & (leftover < 1e-14 * dataset.lengths)).any() and (
            noise.spread > 1
        ):
            fitted = listed(dataset.tasks._names(dataset.chosen[exact]))
            doubts.append(f"the tasks {fitted} are fitted exactly, which inflates noise_spread")
    for what, (amount, freedom) in amounts.items():
        if len(few := _dominant(amount, freedom)):
            doubts.append(
                f"a few tasks dominate: {listed(dataset.tasks._names(dataset.chosen[few]))} hold "
                f"{amount[few].sum() / amount.sum():.0%} of the {what}"
            )
    return doubts + unidentified


def _dominant(amounts: np.ndarray, freedom: float) -> np.ndarray:
    """The few tasks that are far above the rest, if they hold most of the total.

    Chance alone can put the median of a few χ² amounts near 0, so those must be further above.
    """
    count = (amounts > 0).sum()
    if count < _FEW:
        return np.zeros(0, dtype=int)
    far_above = _FAR_ABOVE * (1 + (1 + (50 / count) ** 2) / freedom**2)
    largest = np.argsort(-amounts)[: max(_FEW, len(amounts) // 100)]
    few = largest[amounts[largest] > far_above * np.median(amounts[amounts > 0])]
    return few if amounts[few].sum() > amounts.sum() / 2 else few[:0]


def _about_spreads(dataset: Dataset) -> list[str]:
    """Warnings of spreads that no amount of rows like these could determine."""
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
