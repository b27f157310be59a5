"""Labels that look like numbers, gaps or dates, which each kind of file stores in its own way."""

import numpy as np
import pandas as pd
import pytest
from torch.testing import assert_close

import torchbounds as tb
from tests.tasks.samples import fitted, table, tasks_of


def relabelled(labels, **columns):
    frame = table(tasks=len(labels), rows=(6, 7), seed=1)
    filled = {name: np.resize(values, len(frame)) for name, values in columns.items()}
    return frame.assign(shop=np.array(labels)[frame.shop], **filled)


def saved(frame, name="new.csv"):
    frame.to_csv(name, index=False)
    return name


@pytest.mark.parametrize("labels", [["1.1", "1.10"], ["1e1", "10"], ["NA"], ["2.50"]])
def test_a_files_tasks_are_the_frames(labels):
    result, frame = fitted(table()), relabelled(labels)
    found, expected = tb.certify(result, saved(frame)), tb.certify(result, frame)
    assert sorted(found.names) == sorted(labels)
    assert_close(found.per_task, expected.per_task)


def test_a_whole_number_is_one_task_however_it_is_written():
    assert len(tasks_of(saved(relabelled(["1", "1.0", "2"])))) == 2


@pytest.mark.parametrize("level", ["None", "NA", "1.0", "0.50"])
def test_a_fitted_category_is_known_when_it_is_alone_in_a_file(level):
    past = relabelled(list("abcdefgh"), c=[level, "low", "high", "mid"])
    result, new = fitted(past, features=["c"]), past[past.c == level]
    assert_close(result.predict(saved(new)).mean, result.predict(new).mean)


def test_a_fitted_class_is_known_when_it_is_alone_in_a_file():
    past = relabelled(list("abcdefgh"), y=["NA", "EU", "AS"])
    result, new = fitted(past, "softmax", features=[], covariance="scalar"), past[past.y == "NA"]
    found = tb.certify(result, saved(new))
    assert found.rows == len(new)
    assert_close(found.per_task, tb.certify(result, new).per_task)


@pytest.mark.parametrize("time", ["", " 06:30", " 06:30:01.25"])
def test_a_date_is_one_task_however_it_is_stored(time):
    result, plain = fitted(table()), relabelled([0, 1])
    dated = plain.assign(
        shop=pd.to_datetime(f"2020-01-01{time}") + pd.to_timedelta(plain.shop, "D")
    )
    dated.to_parquet("new.parquet")
    stored = [saved(dated), "new.parquet"]
    stored += [dated.astype({"shop": f"datetime64[{unit}]"}) for unit in ("ms", "ns")]
    expected = result.predict(plain, given=plain).mean
    for rows, given in zip(stored, [*stored[1:], stored[0]], strict=True):
        assert_close(result.predict(rows, given=given).mean, expected)


def test_given_rows_of_other_tasks_draw_a_warning():
    with pytest.warns(UserWarning, match="say nothing of 'b'"):
        fitted(table()).predict(relabelled(["b"]), given=relabelled(["a"]))


def test_a_cell_that_holds_a_list_is_named():
    frame = table()
    with pytest.raises(ValueError, match="column 'a' must hold one number or label"):
        tasks_of(frame.assign(a=[[1]] * len(frame)))


@pytest.mark.parametrize("spelt", [["005", "120"], ["5 ", "120"], ["5.0", "120"]])
def test_labels_that_nearly_match_the_given_rows_are_refused(spelt):
    with pytest.raises(ValueError, match=f"'5' get no given rows, which call them '{spelt[0]}'"):
        fitted(table()).predict(relabelled([5, 120]), given=relabelled(spelt))
