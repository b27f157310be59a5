"""What is data, what is a label and what is missing, in frames and arrays as people hold them."""

import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import torchbounds as tb
from tests.tasks.samples import table, tasks_of
from torchbounds.data.encoding import Encoding

FRAME = table(tasks=6, rows=(8, 9)).drop(columns="region")
ROWS = len(FRAME)
BIG = [2**60 + int(shop) for shop in FRAME.shop]


def inputs(tasks):
    """The features' names, and their values in the table's order and units."""
    encoding = Encoding.learn(tasks, "linear")
    standardized = encoding.inputs(tasks, np.sort(tasks._order))
    return encoding.features[1:], (standardized * encoding.scale + encoding.center)[:, 1:]


def with_feature(cells):
    return tasks_of(FRAME.assign(c=np.resize(np.array(cells, object), ROWS)), features=["c"])


@pytest.mark.parametrize(
    "cells",
    [
        ["2024-05-03", "2024-05-04"],
        ["2024-05", "2024-06"],
        ["03/05/2024", "4/5/24"],
        ["03.05.2024 06:30", "04.05.2024 07:00"],
        ["2024-05-03T06:30:00Z", "2024-05-04T06:30:00+02:00"],
        ["3 May 2024", "May 4, 2024", "03MAY2024", "May-24"],
        ["6:30 PM", "7:15 AM"],
        [datetime.date(2024, 5, 3), datetime.date(2024, 5, 4)],
        ["(1.5)", "(2.5)", "3"],
        ["1,250", "2,500"],
        ["0,5", "1,25"],
        ["$5", "€6"],
        ["5%", "0.06"],
        [f"{weight / 2} kg" for weight in range(16)],
        [f"USD {price}" for price in range(16)],
        ["-"] * 20 + [str(count) for count in range(16)],
    ],
)
def test_dates_and_unread_numbers_never_become_categories(cells):
    with pytest.raises(ValueError, match=r"column 'c': .* is not a number"):
        with_feature(cells)


@pytest.mark.parametrize(
    "cells",
    [
        ["18-24", "65+", "<18"],
        ["10 mg", "20 mg", "5 mg"],
        ["$", "$$", "$$$"],
        ["Jun", "Mar", "May"],
        ["2019-20", "2020-21"],
        ["1st", "2nd", "3rd"],
        ["market 1", "market 12"],
        sorted(f"s{site}" for site in range(16)),
    ],
)
def test_labels_with_digits_are_categories(cells):
    assert inputs(with_feature(cells))[0] == [f"c={cell}" for cell in cells[1:]]


def test_text_that_differs_in_most_rows_is_refused():
    with pytest.raises(ValueError, match=r"'c' differs in nearly every row \(40 values in 48"):
        inputs(with_feature([f"note {at}" for at in range(40)]))


def test_what_may_be_misread_draws_a_warning():
    assert "'NA' counts as a label" in with_feature(["EU", "NA"]).warnings[0]
    assert "codes such as '02134'" in with_feature(["02134", "10001"]).warnings[0]
    stringified = FRAME.assign(shop=FRAME.shop.astype(str).replace("3", "nan"))
    assert "in 'shop', 'nan' counts" in tasks_of(stringified).warnings[0]
    numbered = tasks_of(FRAME.assign(site_id=FRAME.shop // 2), features=None)
    assert "'site_id' looks like an id" in numbered.warnings[0]
    assert not with_feature(["EU", "US"]).warnings


@pytest.mark.parametrize(
    "labels",
    [
        pd.array([None, *BIG[1:]], dtype="Int64"),
        pd.array([None, *BIG[1:]], dtype="int64[pyarrow]"),
        pd.Categorical(pd.array([None, *BIG[1:]], dtype="Int64")),
        pa.array([None, *BIG[1:]]),
        [None, *BIG[1:]],
        [np.nan, *BIG[1:]],
        [np.nan, *map(str, BIG[1:])],
        np.ma.array(BIG, mask=np.arange(ROWS) == 0),
    ],
)
def test_large_ids_survive_a_gap(labels):
    expected = list(dict.fromkeys(map(str, BIG[1:])))
    assert tb.Tasks.from_arrays(FRAME.a, FRAME.y, labels).names == expected
    assert tasks_of(FRAME.to_dict("list") | {"shop": labels}).names == expected


def test_large_ids_survive_in_arrow_and_beside_floats():
    arrow = pa.table(FRAME.to_dict("list") | {"shop": [*BIG[:-1], None]})
    assert tasks_of(arrow).names == list(dict.fromkeys(map(str, BIG)))
    for nested in pd.DataFrame({"outer": 0.5, "inner": BIG}), [(0.5, id_) for id_ in BIG]:
        assert tb.Tasks.from_arrays(FRAME.a, FRAME.y, nested).names[0] == f"0.5/{BIG[0]}"


def test_ids_that_are_already_rounded_are_refused():
    for labels in np.array(BIG, float), (FRAME.shop + 2**24).astype("f4"):
        with pytest.raises(ValueError, match=r"column 'shop'.*lost its last digits"):
            tasks_of(FRAME.assign(shop=labels))
    FRAME.assign(shop="1.23457E+11").to_csv("t.csv", index=False)
    with pytest.raises(ValueError, match=r"line 2, column 'shop'.*1\.23457E\+11"):
        tasks_of("t.csv")


def test_masked_entries_are_missing():
    at = np.arange(ROWS)
    x = np.ma.array(FRAME[["a", "b"]], mask=np.c_[at == 0, at == 1])
    y, shop = np.ma.array(FRAME.y, mask=at == 2), np.ma.array(FRAME.shop.astype(str), mask=at == 3)
    tasks = tb.Tasks.from_arrays(x, y, shop)
    assert "left out 4 rows" in tasks.warnings[0]
    np.testing.assert_allclose(inputs(tasks)[1], FRAME[["a", "b"]][4:])
    with pytest.raises(ValueError, match=r"coefficients is masked at index \[0, 0\]"):
        tb.Tasks.from_coefficients(x, standard_errors=np.ones(x.shape))


def test_labels_that_merged_cells_left_empty_are_refused():
    frame = FRAME.sort_values("shop")
    with pytest.raises(ValueError, match=r"row 1, column 'shop' is empty.*merged cells"):
        tasks_of(frame.assign(shop=frame.shop.mask(frame.shop.duplicated())))


@pytest.mark.parametrize(
    "index",
    [
        {"X": np.arange(ROWS) * 2 + 1},
        {"X.1": np.arange(ROWS) + 1, "X": np.arange(ROWS)[::-1] + 7},
        {"index": np.arange(ROWS) % 20},
        {"ID": np.arange(ROWS) + 1001},
        {"uuid": [bytes([255, at]) for at in range(ROWS)]},
    ],
)
def test_columns_that_are_not_data_are_no_default_features(index):
    tasks = tasks_of(pd.concat([pd.DataFrame(index), FRAME], axis=1), features=None)
    assert inputs(tasks)[0] == ["a", "b"]
    assert all(repr(name) in tasks.warnings[0] for name in index)


def test_an_index_that_pandas_stored_is_no_default_feature():
    FRAME.set_axis(pd.Index(np.arange(ROWS) ** 2, name="sample")).to_parquet("t.parquet")
    assert inputs(tasks_of("t.parquet", features=None))[0] == ["a", "b"]


def test_a_measurement_called_x_is_a_feature():
    for x in FRAME.a, np.arange(ROWS) % 5:
        frame = pd.concat([pd.DataFrame({"X": x}), FRAME[["shop", "y"]]], axis=1)
        assert inputs(tasks_of(frame, features=None))[0] == ["X"]


def test_frames_and_series_are_arrays():
    frame = FRAME[5:].convert_dtypes()
    names, values = inputs(tb.Tasks.from_arrays(frame[["b", "a"]], frame[["y"]], frame.shop))
    assert names == ["b", "a"]
    np.testing.assert_allclose(values, FRAME[["b", "a"]][5:])
    named = tb.Tasks.from_arrays(frame[["b", "a"]], frame.y, frame.shop, features=["a", "b"])
    np.testing.assert_allclose(inputs(named)[1], FRAME[["a", "b"]][5:])
    shuffled = tb.Tasks.from_arrays(frame.a, frame.y.sort_values(), frame.shop)
    np.testing.assert_array_equal(shuffled._table.frame.y, FRAME.y[5:])
    with pytest.raises(ValueError, match=r"y has the same index.*another order"):
        tb.Tasks.from_arrays(FRAME.a, FRAME.y.sort_values(), FRAME.shop)
    listed = tb.Tasks.from_arrays(FRAME.a, list(torch.tensor(FRAME.y)), list(FRAME.shop))
    np.testing.assert_array_equal(listed._table.frame.y, FRAME.y)


VALUES = pd.DataFrame({"age": [1.0, 2.0, 3.0], "pay": [40.0, 50.0, 60.0]}, index=list("uvw"))
ERRORS = VALUES / 10
BACKWARDS = ERRORS.iloc[::-1, ::-1]
SQUARES = [pd.DataFrame(np.diag(row**2), row.index, row.index) for _, row in ERRORS.iterrows()]


@pytest.mark.parametrize(
    ("coefficients", "options"),
    [
        (VALUES, {"standard_errors": BACKWARDS}),
        (VALUES, {"standard_errors": BACKWARDS.add_suffix("_se")}),
        (VALUES, {"standard_errors": ERRORS.set_axis(["p", "q"], axis=1)}),
        (VALUES, {"covariances": [square.iloc[::-1, ::-1] for square in SQUARES]}),
        (VALUES[["pay", "age"]], {"standard_errors": ERRORS, "features": ["age", "pay"]}),
        (
            VALUES[["pay", "age"]],
            {"standard_errors": ERRORS[["pay", "age"]].to_numpy(), "features": ["age", "pay"]},
        ),
        ([VALUES.loc["u"], VALUES.loc["v"][::-1], VALUES.loc["w"]], {"covariances": SQUARES}),
    ],
)
def test_coefficients_and_errors_are_paired_by_name(coefficients, options):
    tasks = tb.Tasks.from_coefficients(coefficients, **options)
    np.testing.assert_array_equal(np.stack(list(tasks._columns.values()), 1), VALUES)
    np.testing.assert_allclose(tasks._estimates.roots.diagonal(axis1=1, axis2=2), ERRORS)


def test_names_that_half_agree_are_refused():
    with pytest.raises(ValueError, match="standard_errors has 'pay', 'sex', which cannot"):
        tb.Tasks.from_coefficients(VALUES, standard_errors=ERRORS.set_axis(["pay", "sex"], axis=1))
