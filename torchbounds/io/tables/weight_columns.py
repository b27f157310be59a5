"""Which columns of a table are weights, and which only say whose weights they are."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from torchbounds.io.names import fold, listed, names_an_index, names_an_owner, select

_LABEL_NAME = re.compile(
    r"#|(row)?(id|idx|index|names?|no\.?|num|number)|row|task|group|model|run|seed|epoch|step|fold"
    r"|\.?(chain|draw|iter|iteration)"
)
_READ_BACK = re.compile(r"X(\.\d+)?|level_0")  # row names that R or pandas has read back
# What Stan, brms, ArviZ and Turing save beside the parameters.
_DIAGNOSTIC = re.compile(
    r"[a-z]\w*__|lprior|log_lik([.\[].*)?|\('(sample_stats|log_likelihood)'.*|sample_stats\W.*|"
    r"n_steps|is_accept|acceptance_rate|log_density|(max_)?hamiltonian_energy(_error)?|tree_depth|"
    r"numerical_error|(nom_)?step_size|diverging|energy_error"
)
_FAR_LARGER, _ENOUGH_ROWS = 10, 8
_MAYBE_DIAGNOSTIC = {"lp", "deviance", "energy", "logprior", "loglikelihood", "logjoint"}


class Column(NamedTuple):
    heading: str | None  # None in a table without a header
    name: str
    is_text: bool  # no cell is a number, or looks like one
    is_whole: bool  # every number is written as an integer


def choose_weights(
    file: str,
    columns: Sequence[Column],
    sample: np.ndarray,
    key: Sequence[str] | None,
    index: bool | None,
) -> tuple[list[int], list[str]]:
    """The positions of the weights, and phrases for what was skipped.

    `sample` holds some or all of the rows, with NaN for whatever is no number.
    """
    names, first_values = [column.name for column in columns], sample[:, 0]
    if key:
        rank = {name: at for at, name in enumerate(select(key, names, file, "column"))}
        kept = [at for _, at in sorted((rank[x], at) for at, x in enumerate(names) if x in rank)]
        others = [name for name in names if name not in rank]
        return kept, [f"{listed(others)}, not named by --key"] * bool(others)
    labels, diagnostics = not_weights(columns)
    if index or (
        index is None and columns[0].heading is not None and names_an_index(columns[0].heading)
    ):
        labels.add(0)
    elif index is False and not columns[0].is_text:
        labels.discard(0)
    elif 0 not in labels | diagnostics and _may_be_index(columns, first_values):
        shown = ", ".join(f"{value:.0f}" for value in first_values[:3])
        raise ValueError(
            f"{file}: the first column, {names[0]!r} ({shown}, …), may number the rows or be a "
            "weight; pass --index to skip it, or --no-index to keep it"
        )
    kept = [at for at in range(len(columns)) if at not in labels and at not in diagnostics]
    if not kept:
        raise ValueError(
            f"{file} has no column of weights, only {listed(names)}; if these should be numbers, "
            "check --delimiter and --decimal"
        )
    # With --no-index the user has vouched for the first column.
    if odd := [at for at in counts_among(kept, columns, sample) if at or index is not False]:
        raise ValueError(
            f"{file}: {describe_counts(odd, columns, sample)}; name the weights with --key, or "
            "keep every column with --key '*'"
        )
    return kept, phrases(columns, labels, diagnostics)


def counts_among(kept: Sequence[int], columns: Sequence[Column], sample: np.ndarray) -> list[int]:
    """The columns of whole numbers among real-valued ones, such as a year, a size or a flag.

    Weights may be whole by chance in a few rows, or be written as 1.0 where they are held fixed.
    """
    sizes = np.abs(np.nan_to_num(sample[:, kept], posinf=0, neginf=0))
    largest, has_fractions = sizes.max(0, initial=0), (sizes != np.rint(sizes)).any(0)
    if not has_fractions.any():
        return []
    far_larger = largest > _FAR_LARGER * largest[has_fractions].max()
    as_integers = np.array([columns[at].is_whole for at in kept])
    beyond_chance = as_integers & (largest > 0) & (len(sample) >= _ENOUGH_ROWS)
    return list(itertools.compress(kept, ~has_fractions & (far_larger | beyond_chance)))


def describe_counts(odd: Sequence[int], columns: Sequence[Column], sample: np.ndarray) -> str:
    shown = ", ".join(f"{value:.0f}" for value in sample[:3, odd[0]])
    return (
        f"among real-valued columns, there are only whole numbers in "
        f"{listed([columns[at].name for at in odd])} ({shown}, …), which may not be weights"
    )


def not_weights(columns: Sequence[Column]) -> tuple[set[int], set[int]]:
    """The positions of the columns that name the rows, and of a sampler's diagnostics."""
    labels = {at for at, column in enumerate(columns) if column.is_text or _is_named_label(column)}
    if not all(column.is_whole or column.is_text for column in columns):
        leading = itertools.takewhile(
            lambda x: x[0] in labels or _is_read_back(x[1]), enumerate(columns)
        )
        labels |= {at for at, _ in leading}
    headings = [column.heading or "" for column in columns]
    found = {at for at, heading in enumerate(headings) if _DIAGNOSTIC.fullmatch(heading)}
    # Names such as step_size may also be weights', unless the table is surely a sampler's.
    sampled = len(found) > 2 or any(
        x.endswith("__") or x.lstrip(".").lower() == "chain" for x in headings
    )
    if not sampled:
        return labels, set()
    return labels, (
        found | {at for at, x in enumerate(headings) if x in _MAYBE_DIAGNOSTIC}
    ) - labels


def phrases(columns: Sequence[Column], labels: set[int], diagnostics: set[int]) -> list[str]:
    skipped = {"names or an index": labels, "a sampler's diagnostics": diagnostics}
    return [
        f"{listed([columns[at].name for at in sorted(found)])}, taken for {what}"
        for what, found in skipped.items()
        if found
    ]


def _is_read_back(column: Column) -> bool:
    return column.is_whole and bool(_READ_BACK.fullmatch(column.heading or ""))


def _is_named_label(column: Column) -> bool:
    heading = column.heading
    return (
        heading is not None
        and column.is_whole
        and bool(
            names_an_index(heading)
            or _LABEL_NAME.fullmatch(fold(heading))
            or names_an_owner(heading)
        )
    )


def _may_be_index(columns: Sequence[Column], values: np.ndarray) -> bool:
    # savetxt writes an index as floats, so the values count here and not their spelling.
    if (
        len(columns) < 2
        or len(values) < 2
        or not ((values >= 0) & (values == np.rint(values))).all()
    ):
        return False
    if values[0] <= 1 and (np.diff(values) == 1).all() and len(values) > 2:
        return True
    fractions_beside = not all(column.is_whole or column.is_text for column in columns[1:])
    return columns[0].is_whole and fractions_beside and len(np.unique(values)) > 1
