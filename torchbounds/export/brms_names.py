"""R that builds a fit's columns, under the names that brms gives to their coefficients.

Each level of a factor becomes a column of 0s and 1s, so that nothing depends on the order of the
data's levels, on the locale or on `options(contrasts)`.
"""

import dataclasses
import json
import re

from torchbounds.export.regression import Regression
from torchbounds.export.row_terms import RowTerms
from torchbounds.io.tables.conventions import YES_NO

# What brms makes of the characters in a column of the model matrix.
_RENAMED = str.maketrans(
    {"+": "P", "-": "M", "*": "MU", "/": "D", "^": "E", "=": "EQ", "$": "USD"}
    | dict.fromkeys(" ()[],\"'?")
)
_RESERVED = {
    *("if", "else", "repeat", "while", "function", "for", "in", "next", "break", "TRUE", "FALSE"),
    *("NULL", "Inf", "NaN", "NA", "Intercept", "intercept", "sigma", "mu"),
    *("row.names", "check.rows", "check.names", "fix.empty.names", "stringsAsFactors"),
}

_YES, _NO = (", ".join(f'"{word}"' for word in YES_NO if YES_NO[word] == x) for x in (1, 0))
_NUMBERS = f"""\
numbers <- function(name) {{
  column <- data[[name]]
  if (is.numeric(column)) return(column)
  text <- tolower(trimws(column))
  text[text %in% c({_YES})] <- "1"
  text[text %in% c({_NO})] <- "0"
  as.numeric(text)
}}"""

_CODES = """\
codes <- function(name, levels) {
  column <- data[[name]]
  text <- if (is.numeric(column)) sprintf("%.15g", column) else as.character(column)
  if (is.logical(column)) text <- ifelse(column, "True", "False")
  unseen <- setdiff(text[!is.na(column)], levels)
  if (length(unseen)) stop(name, " has ", toString(unseen), ", not ", toString(levels))
  match(text, levels)
}"""


def quoted(text: str) -> str:
    """An R string, with nothing in it that could end a line. R has no NUL."""
    escaped = json.dumps(text.replace("\0", ""), ensure_ascii=False)
    return "".join(x if x.isprintable() else f"\\U{{{ord(x):x}}}" for x in escaped)


def _numbers(column: str) -> str:
    return f"numbers({quoted(column)})"


def _codes(column: str, levels: list[str]) -> str:
    return f"codes({quoted(column)}, c({', '.join(map(quoted, levels))}))"


def coefficient_names(terms: list[list[str]]) -> list[str]:
    """R writes a product's variables in the order in which the formula first has them."""
    order = [name for term in terms for name in term]
    return [":".join(sorted(term, key=order.index)) or "Intercept" for term in terms]


@dataclasses.dataclass
class Columns:
    """The columns of the frame that `prepare(data)` returns, as R expressions by name."""

    regression: Regression
    values: dict[str, str] = dataclasses.field(default_factory=dict)

    def add(self, wanted: str, value: str) -> str:
        """The column's name, which is `wanted` as far as brms allows."""
        name = re.sub(r"_(?=_|$)", ".", re.sub(r"[^\w.]", ".", wanted.translate(_RENAMED)))
        name = "".join(x if x.isalpha() or x.isascii() else "." for x in name)
        name = name if name[:1].isalpha() else f"X{name}"
        while name in _RESERVED or self.values.get(name, value) != value:
            name += "."
        self.values[name] = value
        return name

    @property
    def rows(self) -> RowTerms:
        return RowTerms(self.regression, _numbers, _codes, 1, "", "ifelse")

    def group(self, names: list[str] | None) -> str:
        if names is None:
            return self.add("row", "seq_len(nrow(data))")
        labels = [self.add(name, f"data[[{quoted(name)}]]") for name in names]
        return ":".join(labels) or self.add("all_tasks", "1")

    def terms(self, standardized: bool) -> list[list[str]]:
        """The columns that each feature multiplies."""
        encoding, terms = self.regression.encoding, [list[str]()]
        for at, product in enumerate(encoding.products[1:], 1):
            factors = [(x + (level or ""), self.rows.variable(x, level)) for x, level in product]
            if standardized:
                names, values = zip(*factors, strict=True)
                center, scale = float(encoding.center[at]), float(encoding.scale[at])
                factors = [(".".join(names), f"({' * '.join(values)} - {center!r}) / {scale!r}")]
            terms.append([self.add(*factor) for factor in factors])
        return terms

    def function(self) -> str:
        rows = ",\n".join(f"  {name} = {value}" for name, value in self.values.items())
        helpers = [_NUMBERS, _CODES] if "codes(" in rows else [_NUMBERS]
        formula = self.regression.encoding.formula
        if formula and formula.weights:
            helpers.append(f"data <- data[which({_numbers(formula.weights)} > 0), ]")
        body = "\n".join([*helpers, f"data.frame(\n{rows}\n)"]).replace("\n", "\n  ")
        return f"prepare <- function(data) {{\n  {body}\n}}"
