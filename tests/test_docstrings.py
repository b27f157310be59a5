"""Runs the examples in the package's docstrings, in an empty folder."""

import doctest
import importlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import torchbounds as tb

PACKAGE = Path(tb.__file__).parent
MODULES = [
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(PACKAGE.rglob("*.py"))
    if b">>> " in path.read_bytes()
]


@pytest.mark.parametrize("name", MODULES)
def test_the_examples_run(name):
    imported = {"tb": tb, "torch": torch, "np": np, "pd": pd}
    outcome = doctest.testmod(importlib.import_module(name), extraglobs=imported, verbose=False)
    assert outcome.attempted > 0
    assert outcome.failed == 0


@pytest.mark.parametrize("module", [tb, tb.paper, tb.nn, tb.testing], ids=lambda m: m.__name__)
def test_every_public_function_and_class_has_an_example(module):
    def shows_a_value(member):
        examples = doctest.DocTestParser().get_examples(member.__doc__ or "")
        return any(example.want for example in examples)

    public = {name: getattr(module, name) for name in module.__all__}
    lacking = [name for name, item in public.items() if callable(item) and not shows_a_value(item)]
    assert lacking == []
