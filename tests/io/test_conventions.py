"""Every reader gives the same answer on row indexes, missing values, and yes and no."""

import numpy as np
import pandas as pd
import pytest

import torchbounds as tb
from torchbounds.io.tables import read_table
from torchbounds.io.weights import open_weights

ROWS = 24
FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(ROWS, 2)), columns=["a", "y"])
TASKS = np.arange(ROWS) // 6


@pytest.mark.parametrize(
    "heading", ["Unnamed: 0", "X", "X...1", "row.names", "obs", "rn", "#", "Row Index", "row_no"]
)
def test_a_row_index_is_neither_a_weight_nor_a_feature(heading):
    frame = FRAME.copy()
    frame.insert(0, heading, np.arange(1, ROWS + 1))
    frame.to_csv("w.csv", index=False)
    assert open_weights(["w.csv"]).columns == ("a", "y")
    tasks = tb.Tasks.from_frame(frame.assign(task=TASKS), task="task", target="y")
    assert "features=['a']" in repr(tasks)


@pytest.mark.parametrize("gap", ["", "NA", "Na", "n/a", "#N/A", "<NA>", "NULL", "None", r"\N", "."])
@pytest.mark.parametrize("number", ["1.5", "$1.5"])  # Plain numbers are read by a faster route.
def test_a_missing_number(gap, number):
    pd.DataFrame({"a": [number, gap, number], "b": [1, 2, 3]}).to_csv("t.csv", index=False)
    np.testing.assert_array_equal(read_table("t.csv").numbers("a"), [1.5, np.nan, 1.5])


@pytest.mark.parametrize(("yes", "no"), [("Yes", "no"), ("Y", "N"), ("TRUE", "FALSE")])
@pytest.mark.parametrize("likelihood", ["linear", "logistic"])
def test_yes_and_no_are_one_and_zero_under_any_likelihood(yes, no, likelihood):
    def log_loss(y):
        tasks = tb.Tasks.from_formula("y ~ 1 + (1 | task)", {"task": TASKS, "y": y})
        return tb.fit(tasks, likelihood).log_loss

    happened = FRAME.y > 0
    assert log_loss(np.where(happened, yes, no)) == log_loss(happened.astype(float))


def test_a_feature_of_single_letters_stays_categorical():
    frame = FRAME.assign(task=TASKS, a=np.where(FRAME.a > 0, "Y", "N"))
    tasks = tb.Tasks.from_frame(frame, task="task", target="y")
    assert tb.fit(tasks, "linear", covariance="scalar").features == ["intercept", "a=Y"]
