import gc
import importlib.util
import os

import numpy as np
import pytest
import torch
from hypothesis import settings

from torchbounds.kernels import dispatch

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    # The workers already fill the cores, and idle OpenMP threads would spin against them.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_collection_finish():
    """The imported modules and the tests are millions of objects, which need never be searched."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def _seeded_in_a_scratch_folder(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["cpu", *(["cuda"] if torch.cuda.is_available() else [])])
def device(request):
    return torch.device(request.param)


@pytest.fixture(params=["cpu", "cuda"])
def fused(request):
    """Forces a backend, and gives the device that it reads. Without a GPU, Triton interprets."""
    if request.param == "cuda" and not importlib.util.find_spec("triton"):
        pytest.skip("needs Triton")
    with dispatch.using(request.param), np.errstate(all="ignore"):  # the interpreter's padding
        yield request.param if torch.cuda.is_available() else "cpu"
