"""Python that reads a table of new rows as the fit read its own. Users' text goes through repr."""

from collections.abc import Callable

from torchbounds.export.regression import Regression
from torchbounds.export.row_terms import RowTerms
from torchbounds.export.source import Law, indented
from torchbounds.export.writer import PythonWriter
from torchbounds.io.tables.conventions import YES_NO

IMPORTS = "from types import SimpleNamespace\n\nimport numpy as np\nimport pandas as pd"

_WORDS = {word: f"{number:g}" for word, number in YES_NO.items()}
_NUMBERS = f'''\
def numbers(column):
    """Yes and no are 1 and 0."""
    if not pd.api.types.is_numeric_dtype(column):
        words = {_WORDS}
        column = column.astype(str).str.strip().str.lower().replace(words)
    return column.to_numpy(dtype=float)'''

_CODES = '''\
def codes(column, levels):
    """Each value's position among the fitted levels, whatever order the table gives them."""
    whole = [int(x) if isinstance(x, float) and x.is_integer() else x for x in column]
    labels = pd.Index([str(x) for x in whole])
    if unseen := sorted(set(labels) - set(levels)):
        raise ValueError(f"{column.name!r} has {unseen}, but the fit knows only {levels}")
    return pd.Index(levels).get_indexer(labels)'''

_NUMBER_TASKS = '''\
def number_tasks(table, levels):
    """Tasks are numbered in order of first appearance, and a label is read within its parent."""
    if len(levels) == 1 and levels[0][-1] not in table:
        return {"task": np.zeros(len(table), int), "names": ["task"], "nodes": [], "counts": []}
    *outer, task = (
        table.groupby(columns, sort=False, observed=True).ngroup().to_numpy(copy=True)
        if columns
        else np.zeros(len(table), int)
        for columns in levels
    )
    first = np.unique(task, return_index=True)[1]
    names = ["/".join(row) for row in table[levels[-1]].iloc[first].astype(str).to_numpy()]
    counts = [int(nodes.max()) + 1 for nodes in outer]
    return {"task": task, "names": names, "nodes": [x[first] for x in outer], "counts": counts}'''


def reader(regression: Regression) -> list[str]:
    """The definitions that end in `read(table)`."""
    encoding, levels = regression.encoding, regression.levels
    terms = RowTerms(regression, _numbers, _codes, 0, "np.", "np.where")
    lines = [
        '"""A DataFrame\'s rows as arrays. Rows with a missing value are left out."""',
        f"used = {regression.columns!r}",
        "table = table.dropna(subset=[name for name in used if name in table])",
    ]
    if encoding.formula and encoding.formula.weights:
        lines.append(f"table = table[{_numbers(encoding.formula.weights)} > 0]")
    if levels[-1] is None:
        row = "_".join([*regression.columns, "row"])
        lines.append(f"table = table.assign(**{{{row!r}: range(1, len(table) + 1)}})")
        levels = [*levels[:-1], [row]]
    features = [
        " * ".join(terms.variable(*pair) for pair in product) or "np.ones(len(table))"
        for product in encoding.products
    ]
    lines += [
        "features = [",
        *(f"    {feature}," for feature in features),
        "]",
        "return SimpleNamespace(",
        "    x=np.column_stack(features),",
        *(f"    {name}={value}," for name, value in terms.outcome().items()),
        f"    **number_tasks(table, {levels!r}),",
        ")",
    ]
    text = "def read(table):\n" + indented(lines, "    ")
    return [_NUMBERS, *([_CODES] if "codes(" in text else []), _NUMBER_TASKS, text]


def _numbers(column: str) -> str:
    return f"numbers(table[{column!r}])"


def _codes(column: str, levels: list[str]) -> str:
    return f"codes(table[{column!r}], {levels!r})"


def sizes(regression: Regression, convert: str = "{}") -> list[str]:
    """From `rows`, what a `Writer` uses for many tasks."""
    lines = ["tasks = len(rows.names)"]
    if regression.prior.depth:
        nodes = "rows.nodes" if convert == "{}" else f"[{convert.format('x')} for x in rows.nodes]"
        lines.append(f"counts, nodes = rows.counts, {nodes}")
    return lines


def opening(regression: Regression, convert: str = "{}") -> list[str]:
    """The first lines of `regression(table)`. `convert` turns NumPy's array into the library's."""
    names = ["x", "y", *regression.exposure, "task"]
    arrays = [f"{name} = {convert.format('rows.' + name)}" for name in names]
    return ["rows = read(table)", *arrays, *sizes(regression, convert)]


def outcome(regression: Regression, model: PythonWriter) -> Callable[[str], Law]:
    """Adds any lines that draw the noise, and gives the distribution of y under named weights."""
    shape, exposure, level = regression.encoding.shape, regression.exposure, "standard_error"
    if noise := regression.noise():
        level = model.noise(noise)
        level = model.let("noise", level) + "[task]" if noise.spread else level
        if "weight" in exposure:
            level += " / weight**0.5"

    def law(theta: str) -> Law:
        eta = f"({theta}[task] * x).sum(-1)"
        if "offsets" in exposure:
            eta += " + offsets"
        if len(shape) > 1:
            eta = f"({theta}[task].reshape((-1, {shape[0]}, {shape[1]})) * x[:, None]).sum(-1)"
        template = model.dialect.likelihoods[regression.law]
        return Law(template.format(eta=eta, noise=level, math=model.dialect.math))

    return law
