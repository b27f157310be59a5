"""A formula's variables: a column's name, or a few named functions and arithmetic on columns."""

import ast
import re
from collections.abc import Callable
from typing import Any

import numpy as np

NAME = r"`[^`]+`|(?<![\w.])(?:[^\W\d]|\.[^\W\d])[\w.]*"
_DEEPEST = 200
_TOO_DEEP = f"is over {_DEEPEST} operations deep, which is the limit; make that column first"
LABELLING = ("factor", "as.factor", "C")
_FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    "I": np.positive,
    **{name: getattr(np, name) for name in ("log", "log2", "log10", "log1p", "exp", "sqrt")},
    **{name: getattr(np, name) for name in ("abs", "sin", "cos")},
}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
}


def _depth(root: ast.AST) -> int:
    """The longest chain of operations, such as 2 for a + b + c."""
    depth, level = -1, [root]
    while level:
        children = (child for node in level for child in ast.iter_child_nodes(node))
        depth, level = depth + 1, [x for x in children if not isinstance(x, ast.expr_context)]
    return depth


class Expression:
    """`name` is its one spelling, such as "I(x^2)", and `columns` are those that it reads."""

    def __init__(self, text: str) -> None:
        self._names: list[str] = []
        self._text = text.strip()
        try:
            self._tree = ast.parse(
                re.sub(NAME, self._hide, self._text).replace("^", "**"), "", "eval"
            )
        except (SyntaxError, ValueError):
            raise self._refusal("cannot be read") from None
        except (RecursionError, MemoryError):  # Python's parser has limits of its own.
            raise self._refusal(_TOO_DEEP) from None
        if _depth(self._tree.body) > _DEEPEST:
            raise self._refusal(_TOO_DEEP)
        root, self.columns = self._tree.body, list[str]()
        self.is_labels = self._called(root) in LABELLING
        if self.is_labels:
            root = self._argument(root)
            if not isinstance(root, ast.Name):
                raise self._refusal("must hold one column's name")
        self.is_column = isinstance(root, ast.Name)
        inner = self._argument(root) if self._called(root) == "I" else root
        self.is_comparison = isinstance(inner, ast.Compare)
        self.evaluate(lambda name: self.columns.append(name) or np.zeros(2), {})  # type: ignore[func-returns-value]
        self.name = self._spelt(self._tree.body)

    def _hide(self, match: re.Match[str]) -> str:
        """Names such as `yield` and `Sepal.Length` would not survive Python's parser."""
        self._names.append(match[0].strip("`"))
        return f" v{len(self._names) - 1}_ ".lstrip(" " * (match.start() == 0))

    def _spelt(self, node: ast.expr) -> str:
        hidden = ast.unparse(node).replace(" ** ", "^")
        return re.sub(r"v(\d+)_", lambda match: self._names[int(match[1])], hidden)

    def _called(self, node: ast.expr) -> str | None:
        return self._spelt(node.func) if isinstance(node, ast.Call) else None

    def _argument(self, call: ast.expr) -> ast.expr:
        assert isinstance(call, ast.Call)
        if len(call.args) != 1 or call.keywords:
            raise self._refusal(f"must give {self._called(call)} one argument")
        return call.args[0]

    def _refusal(self, why: str) -> ValueError:
        return ValueError(f"{self._text!r:.100} in the formula {why}")

    def evaluate(
        self, numbers: Callable[[str], np.ndarray], scalings: dict[str, list[float]]
    ) -> np.ndarray:
        """`scalings` keeps what each `scale` first saw, so that new rows are scaled alike."""

        def value(node: ast.expr) -> Any:
            match node:
                case ast.Name():
                    return numbers(self._spelt(node))
                case ast.Constant(int() | float() as number) if abs(number) < 1e300:
                    return np.float64(number)
                case ast.UnaryOp(operator, inner) if type(operator) in _OPERATORS:
                    return _OPERATORS[type(operator)](value(inner))
                case ast.BinOp(a, operator, b) if type(operator) in _OPERATORS:
                    return _OPERATORS[type(operator)](value(a), value(b))
                case ast.Compare(a, [relation], [b]) if type(relation) in _OPERATORS:
                    return 1.0 * _OPERATORS[type(relation)](value(a), value(b))
                case ast.Call() if (called := self._called(node)) in _FUNCTIONS:
                    return _FUNCTIONS[called](value(self._argument(node)))
                case ast.Call() if self._called(node) == "scale":
                    seen = value(self._argument(node))
                    known = np.extract(np.isfinite(seen), seen)
                    own = [known.mean(), known.std(ddof=1)] if len(known) > 1 else [0, 0]
                    center, spread = scalings.setdefault(self._spelt(node), [*map(float, own)])
                    return (seen - center) / (spread or 1.0)
            offered = ", ".join([*_FUNCTIONS, "scale", "factor"])
            raise self._refusal(
                f"is not allowed. A term may use columns, numbers, arithmetic and {offered}, as in "
                "I(x^2); make any other column first"
            )

        root = self._tree.body
        with np.errstate(all="ignore"):
            return np.asarray(value(self._argument(root) if self.is_labels else root))
