"""The kernels' own special functions, against torch's in float64."""

import pytest
import torch

from torchbounds.kernels.fusion import fused as run_fused

POSITIVE = torch.logspace(-30, 30, 4001, dtype=torch.float64)
MODERATE = torch.logspace(-20, 1.9, 2001, dtype=torch.float64)
SIGNED = torch.cat([-MODERATE, MODERATE])
ARGUMENTS = {
    **dict.fromkeys(["exp", "expm1", "sinh", "cosh", "tanh", "erf"], SIGNED),
    "log": torch.cat([POSITIVE, 1 + SIGNED[SIGNED.abs() < 0.9]]),
    "log1p": torch.cat([POSITIVE, -MODERATE[MODERATE < 0.999]]),
    "asinh": torch.cat([SIGNED, POSITIVE[POSITIVE < 1e18]]),
}


def applied(x, name):
    return getattr(x.double(), name)()


@pytest.mark.parametrize("name", ARGUMENTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_each_is_good_to_a_few_roundings(fused, name, dtype):
    x = ARGUMENTS[name].to(fused, dtype).expand(2, -1).contiguous()
    found, true = run_fused(applied, x, name, like=x), applied(x, name)
    assert found.dtype == dtype
    # erf is 1 − erfc, and a GPU's exp scales its argument first.
    size = {"erf": 1.0, "exp": true * (1 + x.abs())}.get(name, true.abs())
    assert ((found - true).abs() <= 8 * torch.finfo(dtype).eps * size).all()


@pytest.mark.parametrize("name", ARGUMENTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_none_swallows_a_nan(fused, name, dtype):
    x = torch.full((2, 3), torch.nan, dtype=dtype, device=fused)
    assert run_fused(applied, x, name, like=x).isnan().all()
