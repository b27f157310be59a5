import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import torchbounds as tb
from tests.kernels.cases import BALL, CASES, STANDARDIZED
from torchbounds.kernels import dispatch

pytest.importorskip("triton")


def test_every_kernel_compiles_for_sm_90():
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.compile_for_hopper"]
    done = subprocess.run(
        command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    compiled = json.loads(done.stdout)
    assert len(compiled) > 2 * len(CASES)
    assert {"resident", "cooperative", "_walk"} <= {
        kind for k in compiled.values() for kind in k["kinds"]
    }
    assert all(k["cubin"] > 0 and k["target"].startswith("sm_90") for k in compiled.values())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("backend", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("prior", "design"),
    [
        (tb.Gaussian(1.0), BALL),
        (tb.Laplace(1.0), BALL),
        (tb.Laplace(1.0), STANDARDIZED),
        (tb.HierarchicalGaussian([1.0, 0.5]), BALL),
    ],
)
@pytest.mark.parametrize("far_axis", [0, -1])
def test_offsets_pass_two_to_the_31(backend, prior, design, far_axis):
    # Pages that are never touched are never allocated, so on a CPU this costs a few kilobytes.
    shape = (3, 2, 3) if isinstance(prior, tb.HierarchicalGaussian) else (3, 3)
    strides = list(torch.empty(shape).stride())
    strides[far_axis] = 2**30 + 64
    device = backend if torch.cuda.is_available() else "cpu"
    theta = torch.empty_strided(shape, strides, dtype=torch.float16, device=device)
    theta.copy_(torch.randn(shape))
    with dispatch.using(backend):
        found = tb.regret_bound(prior, theta, design).value
    assert_close(found, tb.regret_bound(prior, theta.contiguous(), design).value)
