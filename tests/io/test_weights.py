"""Whatever wrote the weights, the same numbers come back, in any ranges."""

import pickle
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch

import torchbounds as tb
from torchbounds.io import limits
from torchbounds.io.tables import parquet_weights
from torchbounds.io.weights import open_weights

# Multiples of 1/64 below 4, which every float format holds exactly.
THETA = np.random.default_rng(0).integers(-255, 256, (23, 5)) / 64
TENSOR = torch.from_numpy(THETA)
FRAME = pd.DataFrame(THETA, columns=list("abcde"))
NAMES = [f"model {row}" for row in range(len(THETA))]


def assert_holds(rows, expected):
    """Whole, in rising ranges with gaps, and again from the start."""
    assert rows.shape == expected.shape
    np.testing.assert_array_equal(rows.whole().double(), expected)
    for start, count in (0, 1), (1, 4), (9, 7), (20, 3), (2, 19):
        out = torch.empty(count, *rows.shape[1:], dtype=rows.dtype)
        rows.read(start, out)
        np.testing.assert_array_equal(out.double(), expected[start : start + count])


def text(content, name="w.csv"):
    Path(name).write_text(content, encoding="utf-8")
    return name


def r_table(name):
    lines = [f'"{at}" ' + " ".join(map(str, row)) for at, row in enumerate(THETA, 1)]
    text("\n".join(['"V1" "V2" "V3" "V4" "V5"', *lines]), name)


WRITERS = {
    "savetxt.txt": lambda x: np.savetxt(x, THETA),
    "aligned.out": lambda x: np.savetxt(x, THETA, "%12.6f", header="a b c d e", footer="the end"),
    "titled.txt": lambda x: np.savetxt(x, THETA, header="weights of run 3\nseed 1"),
    "commented.csv": lambda x: np.savetxt(x, THETA, delimiter=",", header="a,b,c,d,e"),
    "savetxt.gz": lambda x: np.savetxt(x, THETA),
    "pandas.csv": lambda x: pd.DataFrame(THETA).to_csv(x),
    "numbered_header.csv": lambda x: pd.DataFrame(THETA).to_csv(x, index=False),
    "shuffled_index.csv": lambda x: FRAME.set_axis(range(230, 0, -10)).to_csv(x),
    "named_index.csv": lambda x: pd.DataFrame(THETA).rename_axis("User ID").to_csv(x),
    "names.tsv": lambda x: FRAME.set_axis(NAMES).to_csv(x, sep="\t", header=False),
    "names_last.csv": lambda x: FRAME.assign(who=NAMES, seed=3).to_csv(x, index=False),
    "european.csv": lambda x: FRAME.to_csv(x, sep=";", decimal=",", encoding="utf-16"),
    "r.txt": r_table,
    "book.xlsx": lambda x: pd.DataFrame(THETA).to_excel(x),
    "wide.parquet": lambda x: FRAME.astype("f4").set_axis(NAMES).to_parquet(x, row_group_size=6),
    "ids.parquet": lambda x: FRAME.assign(task_id=7, who=NAMES).to_parquet(x),
    "lists.parquet": lambda x: pd.DataFrame({"n": 1.5, "w": list(THETA)}).to_parquet(
        x, row_group_size=10
    ),
    "fixed.parquet": lambda x: pq.write_table(
        pa.table({"w": pa.FixedSizeListArray.from_arrays(THETA.ravel().astype("f4"), 5)}), x
    ),
    "plain.npz": lambda x: np.savez(x, ids=np.arange(23), w=THETA, about=np.array({"a": 1})),
    "packed.npz": lambda x: np.savez_compressed(x, np.asfortranarray(THETA.astype(">f4"))),
    "tensor.pt": lambda x: torch.save(torch.nn.Parameter(TENSOR.T.contiguous().T.half()), x),
    "list.pt": lambda x: torch.save(list(TENSOR), x),
    "sparse.pt": lambda x: torch.save(TENSOR.to_sparse(), x),
    "legacy.pth": lambda x: torch.save({"w": TENSOR}, x, _use_new_zipfile_serialization=False),
    "brain.safetensors": lambda x: safetensors.torch.save_file({"w": TENSOR.bfloat16()}, x),
}


@pytest.mark.parametrize("name", WRITERS)
def test_formats(name, monkeypatch):
    monkeypatch.setattr(parquet_weights, "_VALUES_A_BATCH", 20)
    WRITERS[name](name)
    rows = open_weights(name)
    assert_holds(rows, THETA)
    assert "read 23 rows of 5 weights" in rows.notes[0]
    assert rows.paths == [Path(name)]


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["f2", ">f2", "f4", ">f4", "f8", ">f8", "g", "i2", ">i8"])
def test_npy_in_any_dtype_and_layout(dtype, order):
    expected = np.arange(23 * 6.0).reshape(23, 2, 3) - 60
    np.save("w.npy", expected.astype(dtype, order=order))
    assert_holds(open_weights("w.npy"), expected)


def test_nested_lists_in_parquet_are_tasks():
    expected = np.stack([THETA, -THETA], 1)
    pq.write_table(pa.table({"w": expected.tolist()}), "w.parquet")
    assert_holds(open_weights("w.parquet"), expected)


@pytest.mark.parametrize("suffix", ["npz", "pt", "safetensors"])
def test_keys_choose_tensors_in_natural_order(suffix):
    parts = {"head.10.w": TENSOR[9:], "head.2.w": TENSOR[1:9], "head.1.w": TENSOR[0]}
    parts = {key: value.clone() for key, value in parts.items()} | {"bias": torch.zeros(7)}
    name = f"w.{suffix}"
    if suffix == "npz":
        np.savez_compressed(name, **parts)
    elif suffix == "pt":
        nested = {key.removeprefix("head."): value for key, value in parts.items() if key != "bias"}
        torch.save({"head": nested, "bias": parts["bias"], "epoch": 3}, name)
    else:
        safetensors.torch.save_file(parts, name)
    rows = open_weights(name, ["head.*"])
    assert_holds(rows, THETA)
    assert rows.locate(10) == (f"{name} [head.10.w]", 1)
    assert "'bias'" in rows.notes[1]
    with pytest.raises(ValueError, match=r"4 tensors; choose with --key.*'head\.2\.w' \(8, 5\)"):
        open_weights(name)
    with pytest.raises(ValueError, match="did you mean 'bias'"):
        open_weights(name, "bais")
    with pytest.raises(ValueError, match=r"rows of shape \(5,\).*\(7,\)"):
        open_weights(name, "*")


@pytest.mark.parametrize("name", ["w.csv", "w.parquet"])
def test_an_unnamed_kind_of_index_is_asked_about(name):
    frame = FRAME.assign(subject=range(100, 123))[["subject", *"abcde"]]
    (frame.to_csv if name == "w.csv" else frame.to_parquet)(name, index=False)
    with pytest.raises(ValueError, match=r"'subject' \(100, 101, 102.*--index.*--no-index"):
        open_weights(name)
    assert_holds(open_weights(name, index=True), THETA)
    assert_holds(open_weights(name, index=False), frame.to_numpy())
    assert_holds(open_weights(name, ["E", "[ab]"]), THETA[:, [4, 0, 1]])


def test_an_index_saved_as_floats_is_asked_about():
    np.savetxt("w.txt", np.c_[np.arange(23), THETA])
    with pytest.raises(ValueError, match="--index"):
        open_weights("w.txt")


def test_zeros_and_small_integers_are_weights():
    expected = [[0, 1, 0.5], [0, -2, 0], [0, 0, 3]]
    assert open_weights(text("0,1,0.5\n0,-2,0\n0,0,3\n")).whole().tolist() == expected
    assert open_weights(text("1,2,3\n4,5,6\n")).whole().tolist() == [[1, 2, 3], [4, 5, 6]]
    assert open_weights(text("0.5 -1 2\n")).whole().tolist() == [[0.5, -1, 2]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n0.5,1.5\n\n0.5,x\n0.1,2\n", "line 4, column 'b': 'x' is not a number"),
        ("a,b\n0.5,1.5\n0.5,\n", "line 3, column 'b'.*an empty cell"),
        ("0.5,1.5\n0.5,nan\n", "line 2, column 'column2'.*'nan'"),
        ("a,b\n0.5,(1.5)\n0.5,(2.5)\n", r"line 2, column 'b': '\(1\.5\)'"),
        ("a,b\n0.5,tensor(-1.5)\n0.5,tensor(2.5)\n", "line 2, column 'b'"),
        ("[0.5,1.5,2.5]\n[0.5,1.5,2.5]\n", "line 1"),
        ("0.5,1.5\n0.5,1.5,2.5\n0.5,1.5,2.5\n", "line 1 has 2 fields"),
        ("0.5,x,y\n0.5,1.5,2.5\n0.5,1.5,2.5\n", "line 1.*--header"),
        ("a,b\nm,kg\n0.5,1.5\n0.5,1.5\n", "line 2.*units"),
        ("#DIV/0!,1.5\n0.5,1.5\n0.5,2.5\n", "line 1, column 'column1': '#DIV/0!'"),
        ("0.5,1.5\n#N/A,#N/A\n0.5,2.5\n", "line 2, column 'column1'.*'#N/A'"),
        ("a,b\n0.5,\n1.5,\n", "column 'b' is empty"),
        ("0.5 1.5 2.5\n 0.5 1.5\n0.5 1.5 2.5\n", "line 2 has 2 fields"),
        ("a,b\nx,y\n", "no column of weights"),
    ],
)
def test_what_is_not_a_weight_is_refused_by_its_place(content, message):
    with pytest.raises(ValueError, match=rf"w\.csv.*{message}"):
        open_weights(text(content))


def test_empty_cells_that_may_have_been_nan_are_mentioned():
    rows = open_weights(text("0.5,,1.5\n,,\n2.5,,3.5\n,,\n"))
    assert rows.whole().tolist() == [[0.5, 1.5], [2.5, 3.5]]
    assert rows.notes[1:] == [
        "w.csv: skipped 1 empty line",
        "w.csv: skipped 1 empty column",
    ]


def test_bad_parquet():
    pq.write_table(pa.table({"w": [[1.0, 2.0], [3.0, 4.0], [5.0]]}), "ragged.parquet")
    with pytest.raises(ValueError, match=r"ragged\.parquet: row 2 has a list of 1"):
        open_weights("ragged.parquet").whole()
    FRAME.astype({"c": str}).to_parquet("text.parquet")
    with pytest.raises(ValueError, match=r"column 'c' is stored as .*string"):
        open_weights("text.parquet")
    pq.write_table(pa.table({"a": [0.5, 1.5], "b": [0.5, None]}), "null.parquet")
    with pytest.raises(ValueError, match=r"null\.parquet.*row 1"):
        tb.evaluate(tb.Gaussian(1.0), "null.parquet", tb.Design.ball(10, tb.Logistic()))


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_pickles_are_never_loaded():
    objects = np.array([Trap()])
    np.save("w.npy", objects)
    np.savez("w.npz", objects)
    np.savez_compressed("packed.npz", objects)
    torch.save({"w": Trap()}, "w.pt")
    Path("w.pkl").write_bytes(pickle.dumps(Trap()))
    for name in "w.npy", "w.npz", "packed.npz", "w.pt", "w.pkl":
        with pytest.raises(ValueError, match=f"{name}.* holds pickled Python objects"):
            open_weights(name)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "name", ["w.npy", "plain.npz", "tensor.pt", "legacy.pth", "brain.safetensors", "wide.parquet"]
)
@pytest.mark.parametrize("kept", [0, 0.05, 0.5, 0.97])
def test_truncated_files(name, kept):
    WRITERS.get(name, lambda x: np.save(x, THETA))(name)
    data = Path(name).read_bytes()
    Path(name).write_bytes(data[: int(kept * len(data))])
    with pytest.raises(ValueError, match=f"{name}.* truncated"):
        open_weights(name)


def test_limits_are_met_before_unpacking():
    header = {"descr": "<f2", "fortran_order": False, "shape": (1, limits.MAX_WEIGHTS_A_ROW + 1)}
    with open("wide.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        file.truncate(file.tell() + 2 * header["shape"][1])
    with pytest.raises(ValueError, match="weights a row; the limit"):
        open_weights("wide.npy")
    with zipfile.ZipFile("w.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        with archive.open("w.npy", "w") as file:
            np.lib.format.write_array_header_1_0(file, header | {"shape": (2**20, 2**20)})
        archive.getinfo("w.npy").file_size = 2**41
    torch.save(torch.zeros(1).expand(2**20, 2**20), "w.pt")
    for name in "w.npz", "w.pt":
        with pytest.raises(ValueError, match="unpacks to more than 8,589,934,592 bytes"):
            open_weights(name)


def test_a_folder_of_shards():
    folder = Path("shards [1]")
    (folder / "old").mkdir(parents=True)
    np.save(folder / "part-1.npy", THETA[0])
    np.save(folder / "part-2.npy", THETA[1:11].astype("f4"))
    np.save(folder / "part-3.npy", THETA[:0])
    np.save(folder / "part-10.npy", np.asfortranarray(THETA[11:]))
    for stray in "._part-1.npy", "part-11.npy.partial", "part-12.tmp.npy", "README.txt", "_SUCCESS":
        (folder / stray).write_text("not weights")
    rows = open_weights(folder)
    assert_holds(rows, THETA)
    assert rows.locate(12) == (str(folder / "part-10.npy"), 1)
    assert "4 files" in rows.notes[0]
    assert all(name in rows.notes[1] for name in ("part-11.npy.partial", "README.txt", "old/"))
    assert "6 of 10 shards missing" in rows.notes[2]
    assert_holds(open_weights("**/part-*"), THETA)
    np.savetxt(folder / "copy.csv", THETA)
    with pytest.raises(ValueError, match="several formats"):
        open_weights(folder)


def test_shards_must_agree_on_their_columns():
    FRAME[:9].to_csv("1.csv")
    FRAME[9:][list("abced")].to_csv("2.csv")
    with pytest.raises(ValueError, match=r"2\.csv has column 'e' where 1\.csv has 'd'"):
        open_weights("*.csv")
    assert_holds(open_weights("*.csv", list("abcde")), THETA)


def test_only_one_streamed_shard_is_held_at_a_time():
    for at in range(3):
        FRAME.to_parquet(f"{at}.parquet")
    rows = open_weights("*.parquet")
    for start in 0, 23, 46:
        rows.read(start, torch.empty(2, 5, dtype=rows.dtype))
    assert [len(part.held) for part in rows.parts] == [0, 0, 23]


def test_missing_files():
    Path("empty").mkdir()
    with pytest.raises(FileNotFoundError):
        open_weights("w.npy")
    with pytest.raises(ValueError, match="no file matches"):
        open_weights("*.npy")
    with pytest.raises(ValueError, match="no file of weights"):
        open_weights("empty")


@pytest.mark.parametrize("name", ["wide.parquet", "packed.npz", "european.csv", "tensor.pt"])
def test_evaluate_streams_files_to_the_formula(name):
    WRITERS[name](name)
    design = tb.Design.ball(100, tb.Linear())
    result = tb.evaluate(tb.Gaussian(2.0), name, design, memory=3000)
    expected = (THETA**2).sum(1) / 8 + 5 / 2 * np.log1p(100 * 4 / 5)
    assert float(result.mean) == pytest.approx(expected.mean(), rel=1e-6)
