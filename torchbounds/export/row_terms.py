"""What a fit computes from each row of a table, as expressions in Python or R."""

import ast
import dataclasses
from collections.abc import Callable

from torchbounds.export.regression import Regression
from torchbounds.formulas.expressions import Expression

_SIGNS: dict[type, str] = {
    **{ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.USub: "-", ast.UAdd: "+"},
    **{ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="},
    ast.Pow: "**",  # R reads it too.
}


@dataclasses.dataclass(frozen=True)
class RowTerms:
    """Nothing of a formula's text is copied: it is written anew from the checked syntax tree.

    Args:
        numbers: The code for a column's numbers.
        codes: The code for its positions among these levels.
        first: The position of the first level.
        module: What stands before a function such as `log`.
        where: The function that picks between two values.
    """

    regression: Regression
    numbers: Callable[[str], str]
    codes: Callable[[str, list[str]], str]
    first: int
    module: str
    where: str

    def variable(self, name: str, level: str | None) -> str:
        """Its numbers, or whether it is at this level."""
        encoding = self.regression.encoding
        written = encoding.formula.syntax.variables[name] if encoding.formula else None
        if level is None:
            return self._value(written) if written else self.numbers(name)
        if written and encoding.formula and name in encoding.formula.logical:
            return f"1.0 * ({self._value(written)} == {int(level == 'True')})"
        levels = encoding.categories[name] or []
        codes = self.codes(written.columns[0] if written else name, levels)
        return f"1.0 * ({codes} == {levels.index(level) + self.first})"

    def outcome(self) -> dict[str, str]:
        """`y`, and those of `Regression.exposure` that there are."""
        encoding, formula = self.regression.encoding, self.regression.encoding.formula
        target = formula.syntax.target.columns[0] if formula else encoding.target or ""
        if encoding.classes:
            arrays = {"y": self.codes(target, encoding.classes)}
        else:
            arrays = {"y": self._value(formula.syntax.target) if formula else self.numbers(target)}
        if formula is None:
            return arrays
        y = arrays["y"]
        if formula.offsets:
            arrays["offsets"] = " + ".join(map(self._value, formula.syntax.offsets))
        if formula.standard_error:
            arrays["standard_error"] = self.numbers(formula.standard_error)
        if formula.weights:
            arrays["weight"] = self.numbers(formula.weights)
        if formula.syntax.failures:
            arrays["trials"] = f"{y} + {self._value(formula.syntax.failures)}"
        elif "trials" in self.regression.exposure:
            # A target between 0 and 1 is the share of `weight` trials.
            weight, is_share = arrays["weight"], f"({y} > 0) & ({y} < 1)"
            arrays["trials"] = f"{self.where}({is_share}, {weight}, 1)"
            arrays["y"] = f"{self.module}round({y} * {arrays['trials']})"
            arrays["weight"] = f"{self.where}({is_share}, 1, {weight})"
        return arrays

    def _value(self, expression: Expression) -> str:
        formula = self.regression.encoding.formula
        assert formula is not None

        def code(node: ast.expr) -> str:
            match node:
                case ast.Constant(int() | float() as number):
                    return repr(float(number))
                case ast.UnaryOp(sign, inner):
                    return f"({_SIGNS[type(sign)]}{code(inner)})"
                case ast.BinOp(a, sign, b):
                    return f"({code(a)} {_SIGNS[type(sign)]} {code(b)})"
                case ast.Compare(a, [relation], [b]):
                    return f"(1.0 * ({code(a)} {_SIGNS[type(relation)]} {code(b)}))"
                case ast.Call(_, [inner]) if expression._called(node) == "scale":
                    center, spread = map(float, formula.scalings[expression._spelt(node)])
                    return f"(({code(inner)} - {center!r}) / {spread or 1.0!r})"
                case ast.Call(_, [inner]) if expression._called(node) == "I":
                    return code(inner)
                case ast.Call(_, [inner]):
                    return f"{self.module}{expression._called(node)}({code(inner)})"
            return self.numbers(expression._spelt(node))

        if expression.is_labels:
            return self.numbers(expression.columns[0])
        return code(expression._tree.body)
