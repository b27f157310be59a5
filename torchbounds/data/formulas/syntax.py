"""Reading `y ~ terms + (terms | group)`.

formulaic expands the terms. It is shown only placeholders, since it would run a call as Python.
"""

import dataclasses
import math
import re
from typing import NamedTuple

from torchbounds.data.formulas.expressions import NAME, Expression

Term = tuple[str, ...]
"""The variables that are multiplied. The intercept has none."""

_LONGEST, _DEEPEST, _MOST_PRODUCTS = 5000, 20, 5000
_HIGHEST_POWER = 20
_SLOT = r"v\d+"


class Varying(NamedTuple):
    """One `(terms | group)`."""

    group: tuple[str, ...]
    terms: list[Term]
    correlated: bool


@dataclasses.dataclass
class Syntax:
    target: Expression
    failures: Expression | None  # of cbind(successes, failures)
    offsets: list[Expression]
    variables: dict[str, Expression]
    shared: list[Term]
    varying: list[Varying]


def parse(text: str) -> Syntax:
    if not isinstance(text, str) or len(text) > _LONGEST:
        raise ValueError(f"a formula is text of at most {_LONGEST:,} characters; got {text!r:.80}")
    sides = _split(" ".join(text.splitlines()), "~")
    if len(sides) != 2 or not all(map(str.strip, sides)):
        raise ValueError(f"a formula looks like 'y ~ x + (1 + x | group)'; got {text!r:.200}")
    left, failures = sides[0].strip(), None
    if both := re.fullmatch(r"cbind\s*\((.*)\)", left):
        if len(counts := _split(both[1], ",")) != 2:
            raise ValueError(f"cbind takes successes and failures; got {left!r:.200}")
        left, failures = counts[0], Expression(counts[1])
    reader, shared, varying = _Reader(), list[str](), []
    for part in _split(reader.hide(sides[1]), "+"):
        # What is taken away, as in (1 | g) - 1, belongs to the shared terms.
        first, *removed = _split(part, "-")
        if "|" in first:
            varying += reader.varying(first.strip())
            first = "1" if not shared else shared.pop()
        shared.append("-".join([first, *removed]))
    terms = reader.terms("+".join(shared))
    offsets = [reader.offsets[term[0]] for term in terms if term[:1] and term[0] in reader.offsets]
    terms = [term for term in terms if not (len(term) == 1 and term[0] in reader.offsets)]
    used = {name for term in terms + [t for x in varying for t in x.terms] for name in term}
    if used & set(reader.offsets):
        raise ValueError("an offset must stand by itself among the formula's shared terms")
    variables = {name: x for name, x in reader.variables.items() if name in used}
    target = Expression(left)
    if target.name in variables:
        raise ValueError(f"the formula has its target {target.name!r} on both sides")
    return Syntax(target, failures, offsets, variables, terms, varying)


def _depths(text: str) -> list[int]:
    """How many brackets are open after each character. A quoted name counts as inside one."""
    depths, depth, quoted = [], 0, False
    for letter in text:
        quoted ^= letter == "`"
        depth += 0 if quoted else (letter == "(") - (letter == ")")
        depths.append(depth + quoted)
    if depth or quoted or min(depths, default=0) < 0:
        raise ValueError(f"the formula's brackets or backticks do not pair up in {text!r:.200}")
    if max(depths, default=0) > _DEEPEST:
        raise ValueError(f"the formula has brackets over {_DEEPEST} deep")
    return depths


def _split(text: str, mark: str) -> list[str]:
    cuts = [at for at, depth in enumerate(_depths(text)) if not depth and text[at] == mark]
    return [text[a + 1 : b] for a, b in zip([-1, *cuts], [*cuts, len(text)], strict=True)]


class _Reader:
    def __init__(self) -> None:
        self.variables: dict[str, Expression] = {}
        self.offsets: dict[str, Expression] = {}

    def hide(self, text: str) -> str:
        """The text with each variable as v0, v1, …, in order of first appearance."""
        depths, hidden, at = _depths(text), "", 0
        while match := re.compile(rf"({NAME})(\s*\()?").search(text, at):
            end = depths.index(depths[match.end() - 1] - 1, match.end()) + 1 if match[2] else 0
            if match[1] == "offset" and end:
                variable = Expression(text[match.end() : end - 1])
                name = f"offset({variable.name})"
                self.offsets[name] = variable
            else:
                variable = Expression(text[match.start() : end or match.end()])
                name = variable.name
            self.variables.setdefault(name, variable)
            hidden += f"{text[at : match.start()]}v{list(self.variables).index(name)}"
            at = end or match.end()
        return hidden + text[at:]

    def varying(self, hidden: str) -> list[Varying]:
        match = re.fullmatch(r"\(([^|]+)(\|\|?)([^|]+)\)", hidden)
        if not match:
            raise ValueError(
                f"a varying term looks like (1 + x | group); got {self._shown(hidden)!r:.200}"
            )
        groups = [term for term in self.terms(match[3]) if term]
        variables = [self.variables[name] for group in groups for name in group]
        if not groups or not all(x.is_column for x in variables):
            raise ValueError(f"a group must be a column; got {self._shown(match[3])!r:.200}")
        terms = self.terms(match[1])
        columns = [tuple(self.variables[name].columns[0] for name in group) for group in groups]
        return [Varying(group, terms, match[2] == "|") for group in columns]

    def terms(self, hidden: str) -> list[Term]:
        from formulaic import Formula
        from formulaic.errors import FormulaicError

        unreadable = ValueError(f"cannot read the terms {self._shown(hidden)!r:.200}")
        if not re.fullmatch(rf"(?:{_SLOT}\b|[\s\d+\-*/:^()])*", hidden):
            raise unreadable
        hidden = re.sub(r"\*\s*\*", "^", hidden)
        self._require_small_powers(hidden)
        if _products(hidden) > _MOST_PRODUCTS:
            raise ValueError(f"{self._shown(hidden)!r:.200} multiplies out to too many terms")
        try:
            products = [[x.expr for x in term.factors if x.expr != "1"] for term in Formula(hidden)]
        except (FormulaicError, SyntaxError):  # It reads a power such as 02 as Python.
            raise unreadable from None
        if not all(re.fullmatch(_SLOT, slot) for term in products for slot in term):
            raise unreadable
        names = list(self.variables)
        return [tuple(names[at] for at in sorted(int(x[1:]) for x in term)) for term in products]

    def _require_small_powers(self, hidden: str) -> None:
        for power in re.findall(r"\^\s*(\d+(?!\d|\s*\^)|\(\s*\d+\s*\)(?!\s*\^))?", hidden):
            if not 1 <= int(power.strip("() ")[:9] or 0) <= _HIGHEST_POWER:
                raise ValueError(
                    f"a power of terms must be one whole number from 1 to {_HIGHEST_POWER}; got "
                    f"{self._shown(hidden)!r:.200}. For a column's own power, write I(x^2)"
                )

    def _shown(self, hidden: str) -> str:
        return re.sub(_SLOT, lambda slot: list(self.variables)[int(slot[0][1:])], hidden).strip()


def _products(hidden: str) -> float:
    """A ceiling on the work of expanding these terms."""
    for mark in "+-*/:^":
        if len(parts := _split(hidden, mark)) == 1:
            continue
        sizes = [_products(part) for part in parts]
        if mark in "+-":
            return sum(sizes)
        if mark == "^":
            return min(sizes[0], 1e6) ** int(parts[1].strip().strip("()"))
        return math.prod([size + (mark != ":") for size in sizes])
    inner = hidden.strip()
    return _products(inner[1:-1]) if inner[:1] == "(" and 0 not in _depths(inner)[:-1] else 1.0
