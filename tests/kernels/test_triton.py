import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import torchbounds as tb
from tests.kernels.cases import BALL, STANDARDIZED
from torchbounds.kernels import dispatch

pytest.importorskip("triton")


# scripts/test.sh puts the oldest Triton that is supported beside the one that is installed.
OLDEST = Path(sys.prefix, "oldest-triton")


@pytest.mark.parametrize(
    ("check", "triton"),
    [
        *itertools.product(["costs", "sample"], ["installed", "oldest"]),
        ("others", "installed"),
        ("tuning", "installed"),
    ],
)
def test_the_kernels_that_a_card_would_get(check, triton):
    """Each check is a function of `compiled_checks`, which Triton must not be interpreting."""
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    if triton == "oldest":
        if not OLDEST.exists():
            pytest.skip("needs the oldest Triton, which scripts/test.sh installs")
        environment["PYTHONPATH"] = str(OLDEST)
    command = [sys.executable, "-m", "tests.kernels.compiled_checks", check]
    done = subprocess.run(
        command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-1000:] + done.stderr[-3000:]
    assert triton == "installed" or "Triton 3.6." in done.stdout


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
