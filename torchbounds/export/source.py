"""Building a program's text: named constants, with every digit, above the lines that use them."""

import textwrap
from collections.abc import Callable, Iterable

import numpy as np

WIDTH = 96

_TREE_FACTOR = '''\
def tree_factor(scales, nodes):
    """Each task adds one Gaussian step a level, which it shares with all tasks in its node.

    QR gives the covariance's Cholesky factor, even where a level's scale is tiny.
    """
    members = [level == {0}.arange(level.max() + 1)[:, None] for level in nodes]
    steps = [scale[..., None, None] * member for scale, member in zip(scales, members)]
    upper = {0}.linalg.qr({0}.concatenate(steps, -2))[1]
    return (upper * {0}.sign(upper.diagonal(0, -2, -1))[..., None]).swapaxes(-2, -1)'''


def nested(value: np.ndarray, opening: str = "[", closing: str = "]") -> str:
    if not value.ndim:
        return repr(value.item())
    items = (
        map(repr, value.tolist())
        if value.ndim == 1
        else (nested(x, opening, closing) for x in value)
    )
    return opening + ", ".join(items) + closing


def wrapped(line: str, indent: str = "    ") -> str:
    """A long line of numbers, broken where a bracket is open."""
    if len(line) <= WIDTH:
        return line
    cut = next(at for at in range(line.index("="), len(line)) if line[at] in "([{") + 1
    lines = textwrap.wrap(
        line[cut:], WIDTH, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
    )
    return "\n".join([line[:cut], *lines])


def indented(lines: Iterable[str], indent: str) -> str:
    return "\n".join(indent + line for text in lines for line in text.split("\n"))


class Source:
    """What a prior's expression needs to have been defined.

    Args:
        declare: Gives the line that defines a named array in the target's language.
    """

    def __init__(self, declare: Callable[[str, np.ndarray], str]) -> None:
        self.declare = declare
        self.definitions: list[str] = []
        self.lines: list[str] = []
        self.names: list[str] = []

    def fresh(self, name: str) -> str:
        count = self.names.count(name)
        self.names.append(name)
        return f"{name}_{count + 1}" if count else name

    def constant(self, name: str, value: np.ndarray) -> str:
        name = self.fresh(name)
        self.lines.append(self.declare(name, value))
        return name

    def derived(self, name: str, expression: str) -> str:
        name = self.fresh(name)
        self.lines.append(f"{name} = {expression}")
        return name

    def define(self, text: str) -> None:
        if text not in self.definitions:
            self.definitions.append(text)

    def python(self, imports: str, ending: str) -> str:
        body = "\n".join(self.lines) + "\n" * (3 if ending.startswith(("def ", "class ")) else 1)
        gap = "\n\n\n" if self.definitions else "\n\n"
        return gap.join([imports, *self.definitions, body + ending])


def numpy_array(module: str) -> Callable[[str, np.ndarray], str]:
    def declare(name: str, value: np.ndarray) -> str:
        text = nested(value)
        return wrapped(f"{name} = {module}.array({text})") if value.ndim else f"{name} = {text}"

    return declare


def task_factor(source: Source, values: dict[str, np.ndarray], module: str) -> str:
    """The Cholesky factor across tasks: (K, K), or (n, K, K) with scales for each feature."""
    source.define(_TREE_FACTOR.format(module))
    scales, nodes = (source.constant(name, values[name]) for name in ("scales", "nodes"))
    return source.derived("scale_tril", f"tree_factor({scales}, {nodes})")
