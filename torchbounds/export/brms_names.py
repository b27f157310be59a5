"""R that builds a fit's columns, under the names that brms gives to their coefficients.

Each level of a factor becomes a column of 0s and 1s, so that nothing depends on the order of the
data's levels, on the locale or on `options(contrasts)`.
"""

import dataclasses
import json
import re

from torchbounds.export.regression import Regression

# What brms makes of the characters in a column of the model matrix.
_RENAMED = str.maketrans(
    {"+": "P", "-": "M", "*": "MU", "/": "D", "^": "E", "=": "EQ", "$": "USD"}
    | dict.fromkeys(" ()[],\"'?")
)
_RESERVED = {
    *("if", "else", "repeat", "while", "function", "for", "in", "next", "break", "TRUE", "FALSE"),
    *("NULL", "Inf", "NaN", "NA", "Intercept", "intercept", "sigma", "mu"),
}

_NUMBERS = """\
numbers <- function(name) {
  column <- data[[name]]
  if (is.numeric(column)) return(column)
  text <- tolower(trimws(column))
  as.numeric(replace(replace(text, text %in% c("yes", "true"), 1), text %in% c("no", "false"), 0))
}"""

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
    escaped = json.dumps(text.replace("\0", ""), ensure_ascii=False).replace("\\u00", "\\x")
    return "".join(x if x.isprintable() else f"\\U{{{ord(x):x}}}" for x in escaped)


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

    def number(self, column: str) -> str:
        return f"numbers({quoted(column)})"

    def label(self, column: str) -> str:
        return self.add(column, f"data[[{quoted(column)}]]")

    def _factor(self, variable: str, level: str | None) -> tuple[str, str]:
        """A name as R would write it, and the value."""
        if level is None:
            return variable, self.number(variable)
        levels = self.regression.encoding.categories[variable] or []
        codes = f"codes({quoted(variable)}, c({', '.join(map(quoted, levels))}))"
        return variable + level, f"as.numeric({codes} == {levels.index(level) + 1})"

    def terms(self, standardized: bool) -> list[str]:
        """Each feature's term in a formula, which is also its coefficient's name."""
        encoding, terms = self.regression.encoding, ["Intercept"]
        for at, product in enumerate(self.regression.products[1:], 1):
            factors = [self._factor(*pair) for pair in product]
            if standardized:
                names, values = zip(*factors, strict=True)
                center, scale = float(encoding.center[at]), float(encoding.scale[at])
                factors = [(".".join(names), f"({' * '.join(values)} - {center!r}) / {scale!r}")]
            named = [self.add(*factor) for factor in factors]
            # R writes a product's variables in the order in which the formula first has them.
            terms.append(":".join(sorted(named, key=list(self.values).index)))
        return terms

    def function(self) -> str:
        rows = ",\n".join(f"  {name} = {value}" for name, value in self.values.items())
        helpers = [_NUMBERS, *[_CODES] * ("codes(" in rows)]
        body = "\n".join([*helpers, f"data.frame(\n{rows}\n)"]).replace("\n", "\n  ")
        return f"prepare <- function(data) {{\n  {body}\n}}"
