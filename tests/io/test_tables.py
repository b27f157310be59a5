"""Every way of saving one table gives that table, or a message that settles the doubt."""

import gzip
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from torchbounds.io import limits
from torchbounds.io.names import match_column
from torchbounds.io.tables import read_table
from torchbounds.io.tables.labels import meant_as_numbers
from torchbounds.io.tables.numerals import Notation

EXPECTED = {
    "site": ["Zürich", "Zürich", "NA", "São Paulo"],
    "dose": [0.5, -1.25, 3.0, 1e-3],
    "count": [1, 0, 12, 7],
}
CLEAN = "site,dose,count\nZürich,0.5,1\nZürich,-1.25,0\nNA,3,12\nSão Paulo,1e-3,7\n"
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
HEAD, *LINES = CLEAN.splitlines()


def saved(content, name="table.csv"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def columns(table):
    return table.frame.to_dict("list")


SAME_TABLE = {
    "clean": CLEAN,
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "decomposed accents": CLEAN.replace("ü", "u\u0308", 1),
    "semicolons and decimal commas": EUROPEAN,
    "all at once": ("Versuch 3;;\r\n;;\r\n" + EUROPEAN + ";;\r\n").encode("utf-16"),
    "doubled line ends": CLEAN.replace("\n", "\r\r\n"),
    "spaces before quotes": CLEAN.replace("São Paulo,", '"São Paulo", "').replace(",7", '",7'),
    "pipes": CLEAN.replace(",", " | "),
    "title": "Trial of 3 May, 2024\n\n" + CLEAN,
    "export details": "Exported,2024-05-03\nRows,4\n\n" + CLEAN,
    "padded details": "Exported,2024-05-03,\nRows,4,\n,,\n" + CLEAN,
    "group names": "where,what,what\n" + CLEAN,
    "comments": "# made by, a, script\n" + CLEAN.replace("NA", "# a remark\nNA") + "# end\n",
    "excel's sep line": "sep=;\n" + EUROPEAN,
    "empty rows": CLEAN.replace("\n", "\n  \n,,\n"),
    "spaces": CLEAN.replace(",", " , "),
    "quotes": "\n".join('"' + x.replace(",", '","') + '"' for x in CLEAN.splitlines()),
    "quoted decimal commas": "\n".join(
        '"' + x.replace(";", '","') + '"' for x in EUROPEAN.splitlines()
    ),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "trailing delimiters below the header": HEAD + "\n" + "".join(x + ",\n" for x in LINES),
    "typographic minus": CLEAN.replace("-", "−"),
    "totals": CLEAN + "Total,2.251,20\n",
    "pandas' index": pd.DataFrame(EXPECTED).to_csv(),
    "pandas' index twice": pd.DataFrame({"Unnamed: 0": range(4)} | EXPECTED).to_csv(),
    "R's write.table": '"site" "dose" "count"\n"1" "Zürich" 0.5 1\n"2" "Zürich" -1.25 0\n'
    '"3" "NA" 3 12\n"4" "São Paulo" 0.001 7\n',
}


@pytest.mark.parametrize("form", SAME_TABLE)
def test_text_as_people_save_it(form):
    assert columns(read_table(saved(SAME_TABLE[form]))) == EXPECTED


def test_other_formats_give_the_same_table():
    frame = pd.DataFrame(EXPECTED, index=[7, 3, 9, 1])
    frame.to_excel("table.xlsx", startrow=2, startcol=1)
    Path("table.xlsx").rename("table.XLSX")
    frame.astype({"site": "category"}).to_parquet("table.parquet")
    saved(gzip.compress(CLEAN.encode()), "table.csv.gz")
    for name in "table.XLSX", "table.parquet", "table.csv.gz":
        assert columns(read_table(name)) == EXPECTED


def test_notes_say_what_was_read_and_skipped():
    assert read_table(saved(SAME_TABLE["all at once"])).notes == [
        "table.csv: read 4 rows of 3 columns "
        "(semicolon-separated, utf_16, decimal commas, header on line 3)",
        "table.csv: skipped 1 line above the table",
    ]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=2, max_size=8),
    st.sampled_from([(",", "."), (";", ","), ("\t", "."), ("\t", ","), (" ", ".")]),
)
def test_every_float_survives_exactly(values, marks):
    frame = pd.DataFrame({"a": [0.5, *values], "b": [*values, 0.25]})
    frame.to_csv("table.csv", sep=marks[0], decimal=marks[1], index=False)
    table = read_table("table.csv")
    assert [table.numbers(name).tolist() for name in "ab"] == frame.T.to_numpy().tolist()


def test_labels_that_a_number_would_merge_stay_text():
    big = 2**53
    table = read_table(saved(f"id,key,y\n007,{big},1.5\n7,{big + 1},NA\n,{big},\n"))
    assert table.frame["id"].tolist()[:2] == ["007", "7"]
    assert table.frame["id"].isna().tolist() == [False, False, True]
    assert table.frame["key"].nunique() == 2
    np.testing.assert_array_equal(table.numbers("id"), [7, 7, np.nan])
    np.testing.assert_array_equal(table.frame["y"], [1.5, np.nan, np.nan])


@pytest.mark.parametrize("label", ["#1", "# 1", "Total", "a;b", "=1+1", "<b>x</b>", "two\nlines"])
def test_awkward_labels_are_data(label):
    frame = pd.DataFrame({"task": [label, "b", "c", label], "y": [1.5, 2.5, 3.5, 40.0]})
    frame.to_csv("table.csv", index=False)
    assert columns(read_table("table.csv")) == frame.to_dict("list")


def test_a_first_row_with_gaps_is_kept():
    table = read_table(saved("task,x,y\na,,\nb,1.5,2\nc,2.5,3\n"))
    assert table.frame["task"].tolist() == ["a", "b", "c"]


def test_yes_and_no_are_numbers():
    table = read_table(saved("task,won\na,Yes\nb,no\nc,\nd,TRUE\n"))
    np.testing.assert_array_equal(table.numbers("won"), [1, 0, np.nan, 1])


def test_no_header():
    table = read_table(saved("\n".join(LINES)))
    assert table.numbers("Column 2").tolist() == EXPECTED["dose"]
    with pytest.raises(ValueError, match="read as having no header"):
        table.column("dose")


def test_names_are_found_as_they_were_meant():
    assert match_column("log radon", ["floor", " Log_Radon"], "a.csv") == " Log_Radon"
    assert match_column("X", ["x", "X"], "a.csv") == "X"
    with pytest.raises(ValueError, match=r"a\.csv has no column 'flor'; did you mean 'floor'"):
        match_column("flor", ["county", "floor"], "a.csv")
    with pytest.raises(ValueError, match="could be 'ab', 'AB'"):
        match_column("Ab", ["ab", "AB"], "a.csv")


def test_places_count_every_line_of_the_file():
    table = read_table(saved('Title\n\ntask,y\n"two\nlines",1.5\n\nb,oops\nc,2\n'))
    assert [table.place(row) for row in (0, 2)] == ["table.csv, line 4", "table.csv, line 8"]
    with pytest.raises(ValueError, match=r"table\.csv, line 7, column 'y': 'oops' is not a number"):
        table.numbers("Y")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("NA,3,12", "NA,3"), "line 4 has 2 fields where other rows have 3"),
        (CLEAN.replace("NA,3,12", "NA,3,5,12"), "line 4 has 4 fields where other rows have 3"),
        (CLEAN.replace("0.5,1", "0,5,1"), "line 2 has 4 fields"),
        (CLEAN[:-8], "line 5 has 1 field.*truncated"),
        (CLEAN.replace(",12", ',"12'), "line 4: a quote is never closed"),
        ("a,b\n0.5,1,2\n0.5,3,4\n", "line 1 has 2 names, but the rows below have 3"),
        ("a,b,a\n1,2,3\n", "more than one column called 'a'"),
        (HEAD, "a header but no rows"),
        ("", "is empty"),
        (CLEAN.encode("utf-16-le"), "not text.*--encoding"),
        ("名前,y\n、,1\n".encode("shift-jis"), "not text.*--encoding"),
    ],
)
def test_refusals_name_the_file_and_place(content, message):
    with pytest.raises(ValueError, match=rf"table\.csv.*{message}"):
        read_table(saved(content))


@pytest.mark.parametrize(
    ("content", "flag", "answers"),
    [
        ("t;y\na;1,234\nb;2\n", "decimal", {",": [1.234, 2], ".": [1234, 2]}),
        ("t;y\na;1.234\nb;2\n", "decimal", {".": [1.234, 2], ",": [1234, 2]}),
        ("1,2\n0.5,0.25\n", "header", {True: [0.25], False: [2, 0.25]}),
        ("1,5\n2,25\n", "decimal", {",": [1.5, 2.25], ".": [5, 25]}),
    ],
)
def test_ambiguity_names_the_flag_that_settles_it(content, flag, answers):
    with pytest.raises(ValueError, match=f"--{flag}"):
        read_table(saved(content))
    for choice, expected in answers.items():
        table = read_table("table.csv", **{flag: choice})
        assert table.numbers(table.frame.columns[-1]).tolist() == expected


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ('t,y|a,"1,250.00"|b,999.5|c,"2,500"', [1250, 999.5, 2500]),
        ('t,x,y|a,0.5,"1,250"|b,1.5,7', [1250, 7]),
        ('t,y|a,"1,250,000"|b,"12,34,567"', [1250000, 1234567]),
        ("t;y|a;0,5|b;1.234,5", [0.5, 1234.5]),
        ("t;y|a;1 234,5 €|b;-0,5 €", [1234.5, -0.5]),
        ("t;y|a;1'234.5|b;NA", [1234.5, np.nan]),
        ("t,y|a,12.3%|b,-5 %|c,", [0.123, -0.05, np.nan]),
        ("t;y|a;12,3%|b;5%", [0.123, 0.05]),
        ('t,y|a,$5|b,-$6.50|c,"$1,250.00"|d,$-1', [5, -6.5, 1250, -1]),
        ("mean,2.5%,97.5%|0.5,0.1,0.9", [0.9]),
    ],
)
def test_formatted_numbers_are_read(lines, expected):
    table = read_table(saved(lines.replace("|", "\n")))
    np.testing.assert_array_equal(table.numbers(table.frame.columns[-1]), expected)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("t;y|a;0,5|b;1.234", "--decimal"),
        ('t,y|a,0.5|b,"1,250"', "--decimal"),
        ("t,y|a,$5|b,€6|c,$7", "one unit"),
        ("t,y|a,0.5|b,6%|c,0.7", "one unit"),
        ("t,y|a,0.5|b,2024-05-03", "a date"),
    ],
)
def test_a_number_that_its_column_leaves_in_doubt_is_refused(lines, message):
    with pytest.raises(ValueError, match=f"line 3, column 'y'.*{message}"):
        read_table(saved(lines.replace("|", "\n"))).numbers("y")


def test_a_bare_na_is_missing_only_among_quoted_labels():
    for mark in ", ;\t":
        lines = '"g","y"\n"EU",1.5\nNA,2.5\n"NA",NA\n'.replace(",", mark)
        frame = read_table(saved(lines)).frame
        assert frame.isna().to_numpy().tolist() == [[0, 0], [1, 0], [0, 1]]
    frame = read_table(saved('g,y\n"Bonn, West",1\nNA,2\n#N/A,3\nNULL,4\n\\N,5\n')).frame
    assert frame.g.fillna("gap").tolist() == ["Bonn, West", "NA", "gap", "gap", "gap"]


@pytest.mark.parametrize("tail", ["", "\n# the end, at last\n", '"two\nlines";1;2\n'])
def test_what_first_shows_far_down_is_read_and_placed(tail):
    lines = ["Title", "t;x;y", *["a;1;2"] * 70_000, "", " b ;0,5; NA", "007;1;oops"]
    table = read_table(saved("\n".join(lines) + "\n" + tail))
    assert table.frame.t[69_999:70_002].tolist() == ["a", "b", "007"]
    assert table.numbers("x")[69_999:70_002].tolist() == [1, 0.5, 1]
    with pytest.raises(ValueError, match="line 70005, column 'y': 'oops'"):
        table.numbers("y")


def test_merged_cells_hold_their_value_throughout():
    book = openpyxl.Workbook()
    rows = [
        ["Trial"],
        ["site", "dose"],
        [None, "a", "b"],
        ["x", 0.5, 1.5],
        [None, 2.5],
        ["y", 3, 4],
    ]
    for row in rows:
        book.active.append(row)
    for cells in "A1:C1", "A2:A3", "B2:C2", "A4:A5", "B5:C5":
        book.active.merge_cells(cells)
    book.save("book.xlsx")
    expected = {"site": ["x", "x", "y"], "a": [0.5, 2.5, 3], "b": [1.5, 2.5, 4]}
    assert columns(read_table("book.xlsx")) == expected


def test_a_workbooks_own_numbers_ignore_the_decimal_mark():
    pd.DataFrame({"y": [1.234, 0.5, "2,5"]}).to_excel("book.xlsx", index=False)
    assert read_table("book.xlsx", decimal=",").numbers("y").tolist() == [1.234, 0.5, 2.5]


def test_named_encoding_and_delimiter():
    saved("город:y\nМосква:1.5\n".encode("cp1251"))
    table = read_table("table.csv", encoding="windows-1251", delimiter=":")
    assert columns(table) == {"город": ["Москва"], "y": [1.5]}
    for option in "encoding", "delimiter", "decimal":
        with pytest.raises(ValueError, match=f"--{option}"):
            read_table("table.csv", **{"encoding": "cp1251", option: "nonsense"})


@pytest.mark.parametrize(
    ("city", "encoding"),
    [("Москва", "cp1251"), ("Zürich", "cp1252"), ("Łódź", "cp1250"), ("東京", "shift_jis")],
)
def test_a_code_page_is_asked_for_and_never_guessed(city, encoding):
    text = "city,y\n" + "Oslo,0.25\n" * 500 + f"{city},1.5\n"
    saved(text.encode(encoding))
    with pytest.raises(ValueError, match="name its code page with --encoding"):
        read_table("table.csv")
    assert read_table("table.csv", encoding=encoding).frame.city.iloc[-1] == city


@pytest.mark.parametrize("label", ["IL-1β", "Б", "Ã©", "Ìîñêâà", "é\x1b[0m"])
def test_utf_8_is_read_as_such_however_unlikely_its_text(label):
    assert columns(read_table(saved(f"a,y\n{label},1.5\n"))) == {"a": [label], "y": [1.5]}


def test_sheets():
    book = openpyxl.Workbook()
    for title, rows in ("Notes", [["read me"]]), ("Data 1", [[], ["y"], [1.5], ["#REF!"], [2]]):
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save("book.xlsx")
    assert read_table("book.xlsx").name == "book.xlsx [Data 1]"
    book["Notes"].append([2.5])
    book.save("book.xlsx")
    with pytest.raises(ValueError, match="'Notes', 'Data 1'; choose one with --sheet"):
        read_table("book.xlsx")
    for choice in "data1", "3":
        with pytest.raises(ValueError, match=r"book\.xlsx \[Data 1\], row 4, column 'y': '#REF!'"):
            read_table("book.xlsx", sheet=choice).numbers("y")


@pytest.mark.parametrize("name", ["t.xlsx", "t.parquet", "t.csv.gz"])
def test_truncated_files(name):
    frame = pd.DataFrame(EXPECTED)
    {"xlsx": frame.to_excel, "parquet": frame.to_parquet, "gz": frame.to_csv}[name.split(".")[-1]](
        name
    )
    saved(Path(name).read_bytes()[:-30], name)
    with pytest.raises(ValueError, match=f"{name} is truncated"):
        read_table(name)


def test_limits(monkeypatch):
    with pytest.raises(ValueError, match="1,048,577 columns; the limit is 1,048,576"):
        read_table(saved("0.5," * 2**20 + "0.5\n"))
    with open("huge.csv", "wb") as file:
        file.truncate(limits.MAX_TEXT_BYTES + 1)
    with pytest.raises(ValueError, match="more than 1,073,741,824 bytes"):
        read_table("huge.csv")
    monkeypatch.setattr(limits, "MAX_TEXT_BYTES", 10_000)
    with zipfile.ZipFile("big.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", " " * 10_001)
    for name in "big.xlsx", saved(gzip.compress(b"1\n" * 5001), "big.csv.gz"):
        with pytest.raises(ValueError, match="unpacks to more than 10,000 bytes"):
            read_table(name)
    monkeypatch.setattr(limits, "MAX_CELLS", 11)
    pd.DataFrame(EXPECTED).to_parquet("table.parquet")
    for name in saved(CLEAN), "table.parquet":
        with pytest.raises(ValueError, match="the limit is 11 cells"):
            read_table(name)


@pytest.mark.parametrize(
    "cells", [["$ -", "$ 1,000.00"], ["R$ 5,00", "R$ 6,00"], ["$1.2M", "$800k"], ["5 EUR", "6 EUR"]]
)
def test_money_that_is_not_read_is_no_category(cells):
    assert meant_as_numbers(cells, np.array([9, 1]), Notation(".", grouped=False))
