"""A file is read as what it is, whatever it is called, or is refused as what it is."""

import decimal
import gzip
import io
import sqlite3
import tarfile
import uuid
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch

import torchbounds as tb
from torchbounds.io.tables import read_table
from torchbounds.io.weights import open_weights

THETA = np.random.default_rng(0).normal(size=(6, 2))
FRAME = pd.DataFrame(THETA, columns=["a", "b"])


def compressed(codec):
    def write(name):
        with pa.output_stream(name, codec) as file:
            file.write(FRAME.to_csv(index=False).encode())

    return write


def through_a_handle(save):
    def write(name):
        with open(name, "wb") as file:
            save(file)

    return write


TABLES = {
    **{
        codec: lambda x, codec=codec: FRAME.to_csv(x, index=False, compression=codec)
        for codec in ("gzip", "bz2", "xz", "zip")
    },
    "zstd": compressed("zstd"),
    "lz4": compressed("lz4"),
    "parquet": FRAME.to_parquet,
    "xlsx": through_a_handle(lambda x: FRAME.to_excel(x, engine="openpyxl")),
}
TENSORS = {
    "npy": through_a_handle(lambda x: np.save(x, THETA)),
    "npz": through_a_handle(lambda x: np.savez(x, THETA)),
    "torch": lambda x: torch.save({"epoch": 3, "state_dict": {"w": torch.tensor(THETA)}}, x),
    "legacy": lambda x: torch.save(torch.tensor(THETA), x, _use_new_zipfile_serialization=False),
    "safetensors": lambda x: safetensors.torch.save_file({"w": torch.tensor(THETA)}, x),
}


@pytest.mark.parametrize("name", ["best.pth.tar", "w.csv", "w.safetensors", "w"])
@pytest.mark.parametrize("kind", TABLES | TENSORS)
def test_content_counts_and_not_the_name(kind, name):
    (TABLES | TENSORS)[kind](name)
    np.testing.assert_allclose(open_weights(name).whole(), THETA, rtol=1e-15)
    if kind in TABLES:
        np.testing.assert_allclose(read_table(name).frame, THETA, rtol=1e-15)
    else:
        with pytest.raises(ValueError, match="not a table of named columns"):
            read_table(name)


def tar(name, mode="w"):
    with tarfile.open(name, mode) as archive:
        archive.addfile(tarfile.TarInfo("w.csv"))


def zipped(*members):
    def write(name):
        with zipfile.ZipFile(name, "w") as archive:
            for member in members:
                archive.writestr(member, "1,2")

    return write


def database(name):
    connection = sqlite3.connect(name)
    FRAME.to_sql("w", connection)
    connection.close()


def gzipped_npy(name):
    np.save(buffer := io.BytesIO(), THETA)
    Path(name).write_bytes(gzip.compress(buffer.getvalue()))


def raw(data):
    return lambda name: Path(name).write_bytes(data)


@pytest.mark.parametrize(
    ("write", "what"),
    [
        (tar, "is a tar"),
        (lambda x: tar(x, "w:gz"), "unpacked from gzip, is a tar"),
        (gzipped_npy, "unpacked from gzip, is in npy format"),
        (zipped("a.csv", "b.csv"), "zip archive of 'a.csv', 'b.csv'"),
        (zipped("mimetype", "content.xml"), "spreadsheet in another format"),
        (database, "SQLite"),
        (FRAME.to_pickle, "pickled"),
        (FRAME.to_stata, "binary file"),
        (lambda x: FRAME.to_stata(x, version=118), "statistics package"),
        (lambda x: pyarrow.feather.write_feather(FRAME, x), "Arrow"),
        (THETA.tofile, "binary file"),
        (raw(bytes(64)), "binary file"),
        (raw(b"PK\x03\x04\x14\0"), "truncated or damaged, as a zip"),
        (raw(b"\x89HDF\r\n\x1a\n"), "HDF5"),
        (raw(b"<!DOCTYPE html>\n<p>1,2</p>"), "web page"),
        (raw(b"version https://git-lfs.github.com/spec/v1\nsize 12\n"), "Git LFS"),
    ],
)
def test_other_files_are_refused_as_what_they_are(write, what):
    write("w.csv")
    for read in read_table, open_weights:
        with pytest.raises(ValueError, match=rf"w\.csv.*{what}") as refusal:
            read("w.csv")
        assert "encoding" not in str(refusal.value)


def test_a_parquet_folder_keeps_its_partitions_labels():
    sites, years = ["005", "005", "5", "a/b", "a/b", None], [1, 2] * 3
    stored = pa.table({"site": sites, "year": years, "y": THETA[:, 0]})
    pq.write_to_dataset(stored, "t.parquet", partition_cols=["site", "year"])
    Path("t.parquet/_SUCCESS").touch()
    table = read_table("t.parquet")
    found = table.frame.assign(year=table.numbers("year")).fillna("gap").set_index("y")
    expected = [[site or "gap", year] for site, year in zip(sites, years, strict=True)]
    assert found.loc[THETA[:, 0]].to_numpy().tolist() == expected
    assert str(Path("site=005/year=2")) in table.place(table.frame.y.tolist().index(THETA[1, 0]))
    assert sorted(open_weights("t.parquet").whole()[:, 0]) == sorted(THETA[:, 0])


def test_a_parquet_folders_files_must_agree():
    Path("t").mkdir()
    FRAME[:2].to_parquet("t/part-0.parquet", index=False)
    FRAME[2:][["b", "a"]].to_parquet("t/part-1.parquet", index=False)
    np.testing.assert_array_equal(read_table("t").frame, THETA)
    FRAME[["a"]].to_parquet("t/part-2.parquet")
    with pytest.raises(ValueError, match=r"only one of .*part-2\.parquet has 'b'"):
        read_table("t")
    FRAME.astype({"b": str}).to_parquet("t/part-2.parquet")
    with pytest.raises(ValueError, match="disagree on a column's type"):
        read_table("t")


IDS = [2**60, 2**60 + 1, 2**60 + 1, 2**60 + 2, 2**60]
UUIDS = [uuid.UUID(int=2**127 + id_) for id_ in IDS]


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        (pa.array([*IDS, None]), map(str, IDS)),
        (pa.array([*map(decimal.Decimal, IDS), None]), map(str, IDS)),
        (pa.array([*(x.bytes for x in UUIDS), None]), (x.hex for x in UUIDS)),
    ],
)
def test_parquet_labels_keep_their_identity(labels, names):
    pq.write_table(pa.table({"g": labels, "y": THETA[:, 0]}), "t.parquet")
    assert tb.Tasks.from_file("t.parquet", task="g", target="y").names == [*dict.fromkeys(names)]


def test_parquet_categories_stay_categories_and_blobs_stay_out():
    frame = FRAME.assign(
        digits=pd.Categorical(["10", "2", "1"] * 2, ["2", "10", "1"]),
        codes=pd.Categorical([10, 2, 1] * 2),
        blob=[bytes([255, at]) for at in range(6)],
        lists=list(THETA),
    )
    frame.to_parquet("t.parquet")
    tasks = tb.Tasks.from_file("t.parquet", task="a", target="b")
    found = {name: list(column.categories) for name, column in tasks._columns.items()}
    assert found == {"digits": ["2", "10", "1"], "codes": ["1", "2", "10"]}
    assert list(tasks._columns["digits"]) == list(frame.digits)
    assert "'blob', 'lists' holds neither numbers nor text" in tasks.warnings[0]
