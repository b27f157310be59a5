"""What stands in for a decomposition or an early exit, where nothing may be read from a GPU."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import torchbounds as tb
from scripts.benchmarks.counting import counting
from tests.kernels.cases import BALL
from torchbounds.kernels import jacobi
from torchbounds.numerics.tensors import without_reads

WAITING = {"_linalg_svd", "_linalg_eigh"}


@pytest.fixture(autouse=True)
def _the_host_is_as_a_gpu(monkeypatch):
    monkeypatch.setattr(jacobi, "is_cheap_to_read", lambda device: False)


def matrices(kind, *shape):
    drawn = torch.randn(shape, dtype=torch.float64)
    if kind == "graded":
        return drawn * torch.logspace(0, -12, shape[-1], dtype=torch.float64)
    if kind == "of rank one":
        return drawn[..., :1] * drawn[..., :1, :]
    return {"full": drawn, "zero": 0 * drawn, "identity": torch.eye(*shape[-2:]).double()}[kind]


@pytest.mark.parametrize("kind", ["full", "graded", "of rank one", "zero", "identity"])
@pytest.mark.parametrize("shape", [(1, 1), (5, 1), (2, 2), (3, 7, 5), (4, 9), (24, 24)])
def test_singular_values_agree_with_numpy(kind, shape, device):
    given = matrices(kind, *shape)
    with without_reads():
        found = jacobi.squared_singular_values(given.to(device)).cpu().sort(descending=True).values
    true = np.linalg.svd(given, compute_uv=False) ** 2
    np.testing.assert_allclose(found, true, rtol=1e-9, atol=1e-13 * true.max())


def test_they_have_two_derivatives():
    def total(x):
        with without_reads():
            return jacobi.squared_singular_values(x).log1p().sum()

    def by_determinant(x):
        return (torch.eye(3) + x.T @ x).logdet()

    x = matrices("full", 5, 3)
    for derivative in torch.autograd.functional.jacobian, torch.autograd.functional.hessian:
        assert_close(derivative(total, x), derivative(by_determinant, x))


def test_an_unconverged_rotation_gives_no_number(monkeypatch):
    monkeypatch.setattr(jacobi, "orthogonalizing", lambda rows: torch.eye(4).double())
    with without_reads():
        assert jacobi.squared_singular_values(matrices("full", 4, 4)).isnan().all()


@pytest.mark.parametrize("name", ["multivariate", "low rank", "student-t"])
def test_an_unchecked_tight_bound_is_the_same_and_waits_for_nothing(name, device):
    factor, theta = matrices("full", 5, 5).to(device), matrices("full", 7, 5).to(device)
    inputs = tb.Design.from_inputs(matrices("full", 20, 5).to(device), tb.Linear(1.0))
    prior, design = {
        "multivariate": (
            tb.MultivariateGaussian(factor.tril(-1) + factor.diag().exp().diag()),
            BALL,
        ),
        "low rank": (tb.LowRankGaussian(factor[:, :2], 0.1), BALL),
        "student-t": (tb.StudentT(3.0, 1.0), inputs),
    }[name]
    expected = tb.regret_bound(prior, theta, design, method="tight").value
    tb.regret_bound(prior, theta, design, method="tight", check=False)
    with counting(device.type) as counts:
        found = tb.regret_bound(prior, theta, design, method="tight", check=False).value
    assert not counts.reads
    assert not WAITING & {*counts.operations}
    assert_close(found, expected, rtol=1e-9, atol=0)


@pytest.mark.parametrize("likelihood", [tb.Logistic(), tb.Poisson(), tb.Softmax()], ids=str)
def test_an_unchecked_update_is_the_same_and_waits_for_nothing(likelihood, device):
    classes = 4 if isinstance(likelihood, tb.Softmax) else None
    checked, unchecked = (
        tb.Learner(tb.Gaussian(1.0), likelihood, 3, classes=classes) for _ in "ab"
    )
    for x, y in zip(
        torch.randn(4, 5, 3, device=device), torch.rand(4, 5, device=device), strict=True
    ):
        checked.update(x, y.round())
        with counting(device.type) as counts:
            unchecked.update(x, y.round(), check=False)
    assert not counts.reads
    assert not WAITING & {*counts.operations}
    assert_close(unchecked.log_loss, checked.log_loss, rtol=1e-9, atol=0)
