"""Imports point down the layers of docs/code-map.md, inside functions too, and never go round."""

import ast
import graphlib
from pathlib import Path

import torchbounds as tb

PACKAGE = Path(tb.__file__).parent
LAYERS = [
    ["__main__", "cli", "report", "export", "testing"],
    ["fitting"],
    ["fitting.regression", "fitting.heads"],
    ["fitting.interface", "fitting.results"],
    ["data"],
    ["nn", "tuning", "audit"],
    ["inference", "optimize", "engine", "runs", "io"],
    ["bounds", "paper", "priors", "likelihoods", "design", "bound", "kernels", "numerics"],
    ["devices"],
]
DEPTHS = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}
FILES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path
    for path in PACKAGE.rglob("*.py")
}


def imports_of(path):
    """The package's own modules that a file imports anywhere."""
    names = set()
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                whole = f"{node.module}.{alias.name}"
                names.add(whole if module_of(whole) else node.module)
    return set(filter(None, map(module_of, names)))


def module_of(name):
    package, _, inner = name.partition(".")
    files = (x for x in (inner, f"{inner}.__init__") if package == "torchbounds" and x in FILES)
    return next(files, None)


def part_of(module):
    return max((part for part in DEPTHS if f"{module}.".startswith(f"{part}.")), key=len)


IMPORTS = {
    module: imports_of(path)
    for module, path in FILES.items()
    if module != "__init__" and not module.startswith("examples")
}
EDGES = [(module, other) for module, others in IMPORTS.items() for other in others]


def test_imports_point_down():
    assert ("fitting.fitted", "fitting.heads.model") in EDGES
    assert [(a, b) for a, b in EDGES if DEPTHS[part_of(a)] > DEPTHS[part_of(b)]] == []


def test_neither_model_imports_the_other():
    models = {"fitting.regression", "fitting.heads"}
    assert [(a, b) for a, b in EDGES if {part_of(a), part_of(b)} == models] == []


def test_no_import_goes_round():
    order = list(graphlib.TopologicalSorter(IMPORTS).static_order())  # A cycle raises.
    assert order.index("data.tasks") < order.index("fitting.fit")
