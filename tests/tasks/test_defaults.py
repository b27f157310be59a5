"""What the user did not name must not change the fit unseen."""

import numpy as np
import pandas as pd
import pytest

import torchbounds as tb
from tests.cli.running import run
from tests.tasks.samples import table
from torchbounds.data.encoding import Encoding

FRAME = table(tasks=10, rows=(8, 12))[["shop", "a", "y"]]
ROWS, ROLES = np.arange(len(FRAME)), {"task": "shop", "target": "y"}
FLAGS = ["--task", "shop", "--target", "y"]


def features(tasks):
    return Encoding.learn(tasks, "linear").features[1:]


@pytest.mark.parametrize(
    "more",
    [
        {"note": np.where(ROWS % 10, None, "late")},
        {"note": np.where(ROWS % 2, np.nan, ROWS)},
        {"note": np.nan},
        {
            name: np.where(at == ROWS % 10, np.nan, ROWS**at)
            for at, name in enumerate(["note", *"bc"])
        },
    ],
)
def test_gaps_in_columns_that_nobody_named_may_not_cost_many_rows(capsys, more):
    frame = FRAME.assign(**more, w=1.0)
    with pytest.raises(ValueError, match=r"would be left out.*'note'.*name the features"):
        tb.Tasks.from_frame(frame, **ROLES)
    frame.to_csv("t.csv", index=False)
    for command in ["fit"], ["compare"], ["fit", "--weights", "w"]:
        status, _, errors = run(capsys, *command, "t.csv", *FLAGS)
        assert (status, "'note'" in errors) == (2, True)
    assert tb.Tasks.from_frame(frame, **ROLES, features="a").rows == len(frame)


def test_a_few_gaps_or_named_ones_only_cost_their_rows():
    few, many = (FRAME.assign(a=FRAME.a.mask(count > ROWS)) for count in (5, 60))
    assert tb.Tasks.from_frame(few, **ROLES).rows == len(FRAME) - 5
    assert tb.Tasks.from_frame(many, **ROLES, features="a").rows == len(FRAME) - 60
    no_targets = many.assign(y=many.y.mask(ROWS < 60))
    assert tb.Tasks.from_frame(no_targets, **ROLES).rows == len(FRAME) - 60


@pytest.mark.parametrize(
    "index",
    [
        pd.Index([f"visit-{k}" for k in ROWS]),
        pd.Index([f"visit-{k}" for k in ROWS], name="visit"),
        pd.date_range("2024-01-01", periods=len(ROWS)),
        pd.MultiIndex.from_arrays([[f"v{k % 3}" for k in ROWS], [f"w{k}" for k in ROWS]]),
    ],
)
@pytest.mark.parametrize("writer", ["to_csv", "to_parquet", "to_excel"])
def test_a_saved_index_is_no_feature(index, writer):
    getattr(FRAME.set_axis(index), writer)(name := "t.xlsx" if writer == "to_excel" else "t")
    tasks = tb.Tasks.from_file(name, **ROLES)
    assert (features(tasks), tasks.rows) == (["a"], len(FRAME))


def test_an_id_is_no_feature_unless_it_is_named():
    frame = FRAME.assign(user_id=ROWS % 17)
    tasks = tb.Tasks.from_frame(frame, **ROLES)
    assert features(tasks) == ["a"]
    assert "'user_id' looks like an id" in tasks.warnings[0]
    assert features(tb.Tasks.from_frame(frame, **ROLES, features="user_id")) == ["user_id"]


def test_codes_get_no_slope():
    FRAME.assign(zip=np.where(ROWS % 2, "02134", "10027")).to_csv("t.csv", index=False)
    assert features(tb.Tasks.from_file("t.csv", **ROLES)) == ["a", "zip=10027"]
    assert features(tb.Tasks.from_formula("y ~ I(zip) + (1 | shop)", "t.csv")) == ["I(zip)"]


@pytest.mark.parametrize("values", [(0, 1), (1, 2), (-1, 1), (False, True), ("no", "yes")])
def test_a_target_of_two_values_needs_a_likelihood(capsys, values):
    FRAME.assign(y=np.array(values)[ROWS % 2]).to_csv("t.csv", index=False)
    for command in ["fit", *FLAGS], ["compare", *FLAGS], ["fit", "--formula", "y ~ (1 | shop)"]:
        status, _, errors = run(capsys, *command, "t.csv")
        assert (status, "give --likelihood" in errors) == (2, True)


def test_two_values_may_be_fitted_as_linear(capsys):
    FRAME.assign(y=ROWS % 2).to_csv("t.csv", index=False)
    assert (
        run(capsys, "fit", "t.csv", "--formula", "y ~ (1 | shop)", "--likelihood", "linear")[0] == 0
    )


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("I(" + "+".join(["a"] * 201) + ")", "over 200 operations deep"),
        ("I(" + "+".join(["a"] * 2400) + ")", "over 200 operations deep"),
        ("I(" + "-" * 4000 + "a)", "over 200 operations deep"),
        ("log(" * 21 + "a" + ")" * 21, "over 20 deep"),
        *(
            (f"a{power}", "from 1 to 20")
            for power in ("^21", "**999999999", "^(9*9)", "^9^9", "^a")
        ),
        ("a^02", "cannot read"),
        ("(1 | " + "*".join("bcdefghi") + ")", "the limit is 8"),
    ],
    ids=lambda text: text[:12],
)
def test_a_formula_past_a_limit_is_refused(term, message):
    with pytest.raises(ValueError, match=message):
        tb.Tasks.from_formula(f"y ~ {term} + (1 | shop)", FRAME)


def test_a_formula_at_the_limits_is_read():
    total = "I(" + "+".join(["a"] * 200) + ")"
    tasks = tb.Tasks.from_formula(f"y ~ {total} + a^20 + (1 | shop)", FRAME)
    np.testing.assert_allclose(list(tasks._columns.values()), [200 * FRAME.a, FRAME.a])
