"""Optional: scripts/test_exports.sh installs CmdStan and brms. Each test compiles a program."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from tests.export import cmdstan
from tests.export.cases import (
    CASES,
    GROUPS,
    HORSESHOE,
    LOC,
    NON_CENTERED,
    SAME_AREA,
    SAME_SCHOOL,
    assert_same_law,
)
from tests.export.cmdstan import call, log_density, needs_r

pytestmark = cmdstan.needs_stan
FLAT = [name for name, case in CASES.items() if len(case.shape) == 1]
LOCAL, UNIT = np.array([0.3, 1.0, 7.0]), np.array([0.5, -1.0, 0.1])


@pytest.mark.parametrize("name", CASES)
def test_stan(name):
    case = CASES[name]
    Path("model.stan").write_text(case.code("stan"))
    found = [log_density(theta=point) for point in case.points()]
    np.testing.assert_allclose(found, case.expected(), rtol=1e-12)


def test_stan_horseshoe():
    """A likelihood on θ, added where the code says, shows that θ = scale × local × unit."""
    code = HORSESHOE.code("stan").replace("// Add the likelihood here.", "target += sum(theta);")
    Path("model.stan").write_text(code)
    expected = stats.halfcauchy.logpdf(LOCAL) + stats.norm.logpdf(UNIT) + 0.4 * LOCAL * UNIT
    assert log_density(local=LOCAL, unit=UNIT) == pytest.approx(expected.sum(), rel=1e-12)


def through_brms(case):
    """Have brms write the model, with the formula that the code's own comment gives."""
    code = case.code("brms")
    formula = code.split("brm(")[1].split(", data,")[0]
    frame = {"y": [0, 1, 1, 0], "x1": [1, 2, 3, 5], "x2": [2, 0, 1, 1], "task": range(4)}
    pd.DataFrame(frame | {"level1": GROUPS[0], "level2": GROUPS[1]}).to_csv("rows.csv")
    rows = 'read.csv("rows.csv"), bernoulli(), sample_prior = "only"'
    cmdstan.through_brms(code, f"{formula}, {rows}")


@needs_r
@pytest.mark.parametrize("name", FLAT)
def test_brms(name):
    case = CASES[name]
    through_brms(case)
    found = [log_density(b=point) for point in case.points()]
    np.testing.assert_allclose(found, case.expected(), rtol=1e-12)


@needs_r
def test_brms_horseshoe():
    through_brms(HORSESHOE)
    expected = stats.halfcauchy.logpdf(LOCAL) + stats.norm.logpdf(UNIT)
    found = log_density(tuned_unit=UNIT, tuned_local=LOCAL)
    assert found == pytest.approx(expected.sum(), rel=1e-12)
    assert_same_law(cmdstan.variable(cmdstan.sample(12_000), "b")[::6], HORSESHOE)


@pytest.mark.parametrize("name", NON_CENTERED)
def test_stan_non_centered(name):
    Path("model.stan").write_text(NON_CENTERED[name].code("stan"))
    assert_same_law(cmdstan.variable(cmdstan.sample(12_000), "theta")[::6], NON_CENTERED[name])


@needs_r
def test_brms_hierarchy():
    """Each group-level term has its level's scale, and joins the tasks that the level joins."""
    through_brms(CASES["hierarchical"])
    data = json.loads(Path("data.json").read_text())
    draw = call("sample", "num_samples=1", "algorithm=fixed_param").iloc[0]
    levels = (0.7, SAME_AREA), (0.4, SAME_SCHOOL), (0.3, np.eye(4))
    for term, (scale, same) in enumerate(levels, 1):
        assert [draw[f"sd_{term}.{feature}"] for feature in (1, 2, 3)] == [scale] * 3
        np.testing.assert_array_equal(np.equal.outer(data[f"J_{term}"], data[f"J_{term}"]), same)
    root = stats.norm(LOC, 1.2).logpdf([draw[f"b.{feature}"] for feature in (1, 2, 3)])
    assert draw["lprior"] == pytest.approx(root.sum(), rel=1e-12)
