import ast
import itertools
import json
import re

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import torchbounds as tb
from tests.export.cases import CASES, HORSESHOE, SCALE, SPIKE_AND_SLAB, WRAPPED, Case
from tests.tasks import samples
from torchbounds.cli import main
from torchbounds.data.tasks import Tasks
from torchbounds.export.targets import TARGETS, export
from torchbounds.fitting.fit import fit
from torchbounds.runs.stored import Stored


def torchbounds(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    return stop.value.code, *capsys.readouterr()


def prior_in(code):
    names = {}
    exec(code, names)
    return names["prior"]


def test_a_tuned_run(capsys):
    design = tb.Design.ball(50, tb.Softmax())
    tuned = tb.tune(tb.Gaussian(1.0), torch.randn(20, 2, 3), design, run="run")
    status, code, _ = torchbounds(capsys, "export", "run", "--to", "torch")
    assert status == 0
    assert "softmax regression; at most 50 examples" in code
    assert prior_in(code).stddev.tolist() == [tuned.prior.scale.item()] * 6
    printed = torchbounds(capsys, "export", "run", "--to", "Torch", "--json")[1]
    assert json.loads(printed) == {"target": "torch", "code": code}


@pytest.mark.filterwarnings("ignore:a few tasks dominate")
def test_a_fitted_run_is_in_the_tables_units(capsys):
    random = np.random.default_rng(0)
    task, x = np.repeat(range(12), 10), random.normal(50, 10, 120)
    y = (
        random.normal(size=12)[task]
        + random.normal(0.3, 0.1, 12)[task] * x
        + random.normal(size=120)
    )
    tasks = Tasks.from_frame(pd.DataFrame({"t": task, "x": x, "y": y}), task="t", target="y")
    fitted = fit(tasks, "linear", covariance="diagonal", noise="pooled", fallback=0, run="run")
    code = torchbounds(capsys, "export", "run", "--to", "torch")[1]
    expected = stats.multivariate_normal(fitted.loc, fitted.covariance).logpdf([0.5, 0.25])
    found = prior_in(code).log_prob(torch.tensor([0.5, 0.25]).double())
    assert float(found) == pytest.approx(expected, rel=1e-8)
    assert f"noise = torch.tensor({fitted.noise!r}," in code
    assert "normal_lpdf(y[i]" in torchbounds(capsys, "export", "run", "--to", "stan", "--model")[1]


def test_the_shape_is_asked_for_when_the_run_lacks_it(capsys):
    with pytest.raises(ValueError, match="--shape"):
        CASES["gaussian"].code("torch", row_shape=None)
    code = torchbounds(capsys, "export", "prior.json", "--to", "torch", "--shape", "7")[1]
    assert prior_in(code).event_shape == (7,)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([".", "--to", "jags"], "one of torch, pyro"),
        ([".", "--to", "stan", "--shape", "4"], "scale has shape (3,)"),
        ([".", "--to", "stan", "--shape", "0"], "--shape must be"),
        ([".", "--to", "stan", "--model"], "only a run of `fit`"),
        ([".", "--to", "bambi"], "prior alone to pymc"),
        ([".", "--to", "torch", "--model"], "--model is for pyro"),
        (["nowhere", "--to", "stan"], "not a run folder"),
    ],
)
def test_bad_arguments(capsys, arguments, message):
    CASES["laplace"].code("torch")
    status, out, error = torchbounds(capsys, "export", *arguments)
    assert (status, out) == (2, "")
    assert message in error


@pytest.mark.parametrize(
    ("case", "target", "reason"),
    [
        (SPIKE_AND_SLAB, "stan", "no point mass"),
        (SPIKE_AND_SLAB, "brms", "no point mass"),
        (HORSESHOE, "torch", "exponential integral"),
        (WRAPPED, "pymc", "no translation"),
        (CASES["student-t"], "sklearn", "L2 and L1"),
        (CASES["gaussian per feature"], "sklearn", "has a mean"),
        (CASES["softmax"], "brms", "reference class"),
        (CASES["hierarchical per feature"], "brms", "names"),
        (
            Case(tb.Mixture([0.5, 0.5], [tb.Horseshoe(1.0), tb.Gaussian(1.0)]), None),
            "pyro",
            "closed",
        ),
        (
            Case(tb.Gaussian(np.stack([SCALE, 2 * SCALE])), None, (2, 3), "softmax"),
            "sklearn",
            "class",
        ),
    ],
)
def test_nothing_is_approximated(case, target, reason):
    with pytest.raises(ValueError, match=f"{target} cannot express.*{reason}"):
        case.code(target)


@pytest.mark.parametrize("name", CASES)
def test_the_optional_targets_code_is_well_formed(name):
    for target in "pyro", "numpyro", "pymc":
        stored = ast.walk(ast.parse(CASES[name].code(target)))
        assert "prior" in {node.id for node in stored if isinstance(node, ast.Name)}
    stan = CASES[name].code("stan")
    assert "target += " in stan
    assert [stan.count(mark) for mark in "([{"] == [stan.count(mark) for mark in ")]}"]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_names_stay_text():
    """Outside its strings and comments, the code has nothing of the table's names."""
    odd = "x\"'`\nquit()\r\u2028*/ } {0} \\" + " long" * 40 + "\x00"
    frame = samples.table(tasks=6).assign(c=lambda rows: np.where(rows.b > 0, "é", "é" + odd))
    frame = frame[["shop", "y", "c"]].set_axis([odd + "t", odd + "y", odd], axis=1)
    tasks = Tasks.from_frame(frame, task=[odd + "t"], target=odd + "y")
    fit(tasks, "linear", covariance="diagonal", noise="pooled", fallback=0, run="run")
    for target, model in itertools.product(TARGETS[:-1], [False, True]):
        code = export(Stored.read("run"), target, model=model and target != "torch")
        assert "quit()" in code
        assert all(line.isprintable() for line in code.split("\n"))
        if target in ("stan", "brms"):
            assert "quit(" not in re.sub(r'"(\\.|[^"\\])*"|(#|//).*', "", code)
        else:
            assert "quit" not in {getattr(node, "id", "") for node in ast.walk(ast.parse(code))}
