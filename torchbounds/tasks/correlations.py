"""How the weights that vary by task go together, for the printout."""

import itertools

import numpy as np

from torchbounds.io.names import listed
from torchbounds.tasks.model import Model

_MOST_SHOWN = 15  # correlations at one level
_SINGULAR = 1e-4  # the least eigenvalue of a correlation matrix, below which it counts as 0
_COLLAPSED = 1e-3  # a standardised spread so small that its correlations mean nothing


def correlation_lines(model: Model) -> list[tuple[str, str]]:
    """A heading and a text for each level's correlations, and for each singular covariance.

    A softmax has none: a shift common to its classes changes them, and changes no prediction.
    """
    encoding, lines = model.encoding, list[tuple[str, str]]()
    if encoding.classes or model.family != "gaussian" or not model.is_whitened:
        return lines
    in_the_table, names = model.level_covariances(), encoding.weight_names
    levels = zip(encoding.levels, encoding.effects.blocks, model.moments[1], strict=True)
    for level, blocks, standardized in levels:
        pairs, least = [], _COLLAPSED * model.population.noise.level
        for block in blocks:
            own = standardized[np.ix_(block, block)]
            varying = [at for at in block if standardized[at, at] > least**2]
            if len(varying) < 2 or not np.triu(np.abs(own) > 1e-12 * own.max(), 1).any():
                continue  # It was fitted without correlations.
            shown = _correlations(in_the_table[level].numpy()[np.ix_(varying, varying)])
            pairs += [
                f"{names[a]} and {names[b]} {shown[i, j]:+.2f}"
                for (i, a), (j, b) in itertools.combinations(enumerate(varying), 2)
            ]
            # Judged on centred features, since a feature far from 0 alone gives nearly ±1.
            centered = _correlations(standardized[np.ix_(varying, varying)])
            if np.linalg.eigvalsh(centered)[0] < _SINGULAR:
                text = (
                    f"Some combination of {listed([names[at] for at in varying])} does not vary "
                    f"by {level!r}. The tasks may be too few to support this many varying terms"
                )
                lines.append(("Singular fit", text))
        if pairs:
            many = f"{len(pairs):,} of them; see level_covariances"
            text = many if len(pairs) > _MOST_SHOWN else "; ".join(pairs)
            lines.append((f"Correlations by {level}", text))
    return sorted(lines, key=lambda line: line[0] == "Singular fit")


def _correlations(covariance: np.ndarray) -> np.ndarray:
    deviations = np.sqrt(covariance.diagonal()).clip(min=1e-150)
    return covariance / np.outer(deviations, deviations)
