"""Which columns of a file or a frame are weights, and which only say whose weights they are."""

import itertools
import re
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from torchbounds.io.names import fold, listed, select
from torchbounds.io.pairing import with_columns_of
from torchbounds.io.tables.conventions import is_row_index, is_unnamed_index, names_an_owner

# Headings of whole numbers that say whose weights a row holds, and may repeat.
_LABEL_NAME = re.compile(
    r"names?|num|number|task|group|model|run|seed|epoch|step|fold|\.?(chain|draw|iter|iteration)"
)
# What Stan, brms, ArviZ and Turing save beside the parameters.
_DIAGNOSTIC = re.compile(
    r"[a-z]\w*__|lprior|log_lik([.\[].*)?|\('(sample_stats|log_likelihood)'.*|sample_stats\W.*|"
    r"n_steps|is_accept|acceptance_rate|log_density|(max_)?hamiltonian_energy(_error)?|tree_depth|"
    r"numerical_error|(nom_)?step_size|diverging|energy_error"
)
_FAR_LARGER, _ENOUGH_ROWS, _SAMPLE_ROWS = 10, 8, 1024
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
        return kept, [f"{listed(others)}, not named by --key"] if others else []
    labels, diagnostics = _not_weights(columns)
    if index or (
        index is None and columns[0].heading is not None and is_unnamed_index(columns[0].heading)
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
    if counts := [at for at in _counts_among(kept, columns, sample) if at or index is not False]:
        raise ValueError(
            f"{file}: {_describe_counts(counts, columns, sample)}; name the weights with --key, or "
            "keep every column with --key '*'"
        )
    return kept, _skipped_in_words(columns, labels, diagnostics)


def _counts_among(kept: Sequence[int], columns: Sequence[Column], sample: np.ndarray) -> list[int]:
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


def _describe_counts(counts: Sequence[int], columns: Sequence[Column], sample: np.ndarray) -> str:
    shown = ", ".join(f"{value:.0f}" for value in sample[:3, counts[0]])
    return (
        f"among real-valued columns, there are only whole numbers in "
        f"{listed([columns[at].name for at in counts])} ({shown}, …), which may not be weights"
    )


def _not_weights(columns: Sequence[Column]) -> tuple[set[int], set[int]]:
    """The positions of the columns that name the rows, and of a sampler's diagnostics."""
    labels: set[int] = set()
    has_fractions = not all(column.is_whole or column.is_text for column in columns)
    for at, column in enumerate(columns):
        # Among whole-numbered weights, a first column called X is likelier to be one of them.
        if column.is_text or _is_label(column, comes_first=has_fractions and len(labels) == at):
            labels.add(at)
    headings = [column.heading or "" for column in columns]
    diagnostics = {at for at, heading in enumerate(headings) if _DIAGNOSTIC.fullmatch(heading)}
    # Names such as step_size may also be weights', unless the table is surely a sampler's.
    is_a_samplers = len(diagnostics) > 2 or any(
        x.endswith("__") or x.lstrip(".").lower() == "chain" for x in headings
    )
    if not is_a_samplers:
        return labels, set()
    diagnostics |= {at for at, heading in enumerate(headings) if heading in _MAYBE_DIAGNOSTIC}
    return labels, diagnostics - labels


def _skipped_in_words(
    columns: Sequence[Column], labels: set[int], diagnostics: set[int]
) -> list[str]:
    skipped = {"names or an index": labels, "a sampler's diagnostics": diagnostics}
    return [
        f"{listed([columns[at].name for at in sorted(positions)])}, taken for {what}"
        for what, positions in skipped.items()
        if positions
    ]


def _is_label(column: Column, comes_first: bool) -> bool:
    if (heading := column.heading) is None or not column.is_whole:
        return False
    names_the_model = _LABEL_NAME.fullmatch(fold(heading)) or names_an_owner(heading)
    return bool(names_the_model) or is_row_index(heading, comes_first)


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


class FrameWeights:
    """Takes the weights from a frame, or from each of its chunks in the first one's order."""

    def __init__(self) -> None:
        self.names: list[Any] | None = None
        self.kept: list[int] = []

    def __call__(self, chunk: pd.DataFrame | pd.Series) -> pd.DataFrame | pd.Series:
        if self.names is None:
            self.names = list(chunk.keys())
            self.kept = _weights_of_frame(chunk) if chunk.ndim == 2 else list(range(len(chunk)))
        if len(chunk.keys()) != len(self.names):
            raise ValueError(
                f"the source's rows change from {len(self.names)} to {len(chunk.keys())} columns"
            )
        chunk = with_columns_of(self.names, chunk, "a chunk")
        return chunk if len(self.kept) == len(self.names) else chunk.take(self.kept, chunk.ndim - 1)


def _weights_of_frame(frame: pd.DataFrame) -> list[int]:
    """Text stays, to be refused by its name, since it may be numbers that were never parsed."""
    kinds = [dtype.kind for dtype in frame.dtypes]
    columns = [Column(str(x), str(x), False, kinds[at] in "iub") for at, x in enumerate(frame)]
    labels, diagnostics = _not_weights(columns)
    for phrase in _skipped_in_words(columns, labels, diagnostics):
        warnings.warn(f"theta: skipped {phrase}", stacklevel=2)
    kept = [at for at in range(len(columns)) if at not in labels and at not in diagnostics]
    numeric = [at for at in kept if kinds[at] in "iufb"]
    sample = np.full((min(len(frame), _SAMPLE_ROWS), len(columns)), np.nan)
    sample[:, numeric] = frame.iloc[: len(sample), numeric].to_numpy(float, na_value=np.nan)
    if counts := _counts_among(numeric, columns, sample):
        raise ValueError(
            f"theta: {_describe_counts(counts, columns, sample)}; drop what is not, or keep every "
            "column with .to_numpy()"
        )
    return kept
