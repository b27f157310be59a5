"""Checkpoints that Linux would refuse to map whole. The files are sparse, so they take no disk."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from tests.io.test_weights import TENSOR
from torchbounds.io.weights import open_weights

WIDTH = 1024


@pytest.fixture
def rows():
    if sys.platform != "linux":
        pytest.skip("needs Linux")
    sizes = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    with Path("probe").open("wb") as file:
        file.truncate(2**24)
    if Path("probe").stat().st_blocks > 2**10:
        pytest.skip("needs sparse files")
    return (int(sizes["MemTotal:"]) + int(sizes["SwapTotal:"])) // 2  # of 4 kB, so twice as much


def test_safetensors(rows):
    about = {"dtype": "F32", "shape": [rows, WIDTH], "data_offsets": [0, rows * WIDTH * 4]}
    header, last = json.dumps({"w": about}).encode().ljust(120), torch.rand(1, WIDTH)
    with Path("w.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.seek((rows - 1) * WIDTH * 4, os.SEEK_CUR)
        file.write(last.numpy().tobytes())
    weights, read = open_weights("w.safetensors"), torch.empty(1, WIDTH)
    weights.read(rows - 1, read)
    assert weights.shape == (rows, WIDTH)
    assert read.equal(last)


def test_a_pytorch_file(rows):
    with FakeTensorMode():
        tensor = torch.empty(rows, WIDTH)
    with torch.serialization.skip_data(materialize_fake_tensors=True):
        torch.save({"w": tensor}, "w.pt")
    assert open_weights("w.pt").shape == (rows, WIDTH)


def test_a_pytorch_file_that_cannot_be_mapped_gives_the_same_rows(monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError(f"unable to mmap: {os.strerror(12)} (12)")

    tensors = {"first": torch.ones(7), "view": TENSOR[3:], "half": TENSOR.half(), "t": TENSOR.T}
    torch.save(tensors, "w.pt")
    monkeypatch.setattr(torch.UntypedStorage, "from_file", refuse)
    assert open_weights("w.pt", "view").whole().equal(TENSOR[3:])
    assert open_weights("w.pt", "half").whole().equal(TENSOR.half())
    assert open_weights("w.pt", "t").whole().equal(TENSOR.T)
    monkeypatch.setattr("torchbounds.io.limits.MAX_UNPACKED_BYTES", TENSOR.nbytes - 1)
    with pytest.raises(ValueError, match="cannot be streamed"):
        open_weights("w.pt", "t")
