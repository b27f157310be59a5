"""Labels stay text in a spreadsheet and in a terminal, and come back as they were."""

import csv
import io
import re
import sys
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import torchbounds as tb
from tests.cli.running import run
from tests.tasks.samples import table
from torchbounds.io.tables import read_table
from torchbounds.io.tables.writing import to_csv

FORMULAS = ["=1+1", "@SUM(1)", "+1+1", "-2+3", "＝1", "'=1", '=A("x","y")']
PLAIN = ["-3", "-1.5e3", "a\rb", "a\nb", "a;=1", "a\t=1", "'tis", "#1", "Москва"]
CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]")


def cells(text, **dialect):
    return list(csv.reader(io.StringIO(text, newline=""), **dialect))


def fit_with(labels, task, feature):
    frame = table(tasks=len(labels), rows=(4, 8))[["shop", "a", "y"]]
    frame = frame.assign(shop=[labels[at] for at in frame.shop], y=frame.y - 40)
    frame = frame.rename(columns={"shop": task, "a": feature})
    frame.to_parquet("t.parquet")
    tasks = tb.Tasks.from_frame(frame, task=task, target="y")
    return frame, tb.fit(tasks, "linear", covariance="scalar", noise="pooled", run="r")


def test_written_labels_are_no_formulas_and_are_read_back(capsys):
    frame, result = fit_with(FORMULAS + PLAIN, "=shop", "@a")
    written = {label: f"'{label}" for label in FORMULAS} | dict(zip(PLAIN, PLAIN, strict=True))
    for command, expected in (
        (["posterior"], result.posterior(frame).to_frame()),
        (["predict", "--given", "t.parquet"], result.predict(frame, frame).to_frame()),
    ):
        printed = run(capsys, *command, "r", "t.parquet")[1]
        assert run(capsys, *command, "r", "t.parquet", "--out", "o.csv", "--overwrite")[0] == 0
        assert Path("o.csv").read_bytes().decode() == printed
        header, *rows = cells(printed)
        assert header == [f"'{name}" if name[0] in "=@" else name for name in expected]
        assert [row[0] for row in rows] == [written[label] for label in expected["=shop"]]
        assert [float(row[1]) for row in rows] == list(expected.iloc[:, 1])
        pd.testing.assert_frame_equal(read_table("o.csv").frame, expected, check_dtype=False)
    assert expected.iloc[:, 1].max() < 0


@given(st.lists(st.text("=+-@'\",;\t\r\n a", min_size=1, max_size=5), min_size=1, max_size=4))
def test_any_label_is_one_cell_of_text(labels):
    labels = [f"{label}z" for label in labels]
    text = to_csv(pd.DataFrame({"label": labels, "x": -1.5, "y": 2.5}))
    rows = cells(text)[1:]
    assert [row[1:] for row in rows] == [["-1.5", "2.5"]] * len(labels)
    assert not [row for row in rows if re.match(r"\s*[-=+@]|[\t\r]", row[0])]
    Path("o.csv").write_bytes(text.encode())
    assert list(read_table("o.csv").frame.label) == [label.strip() for label in labels]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_control_characters_do_not_reach_the_terminal(capsys, monkeypatch):
    labels = ["\x1b[2Ja", "\x1b]0;b\x07", "c\rd", "\x9b31me", "\u202ef", "g\x08"]
    frame, result = fit_with(labels, "sh\x1bop", "\x1b[31ma")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "dumb")  # so that nothing is shown in bold
    shown = [str(result), str(tb.certify(result, frame))]
    for command in (
        ["fit", "--run", "r", "--resume"],
        ["fit", "t.parquet", "--task", "nothing", "--target", "y"],
        ["fit", "t.parquet", "--formula", "y ~ `\x1b[31ma` + (1 | `sh\x1bop`)"],
        *([name, "r", "t.parquet"] for name in ("certify", "posterior", "predict")),
        *(["export", "r", "--to", to] for to in ("torch", "sklearn", "brms", "bambi")),
        *(["export", "r", "--to", to, "--model"] for to in ("pymc", "stan", "brms", "numpyro")),
    ):
        shown.append("".join(run(capsys, *command)[1:]))
        assert r"\x1b" in shown[-1] or command[0] == "export", command
    assert [text for text in shown if CONTROLS.search(text)] == []
