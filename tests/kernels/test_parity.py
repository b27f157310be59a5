"""The fused kernels against the torch reference. Without a GPU, Triton runs in its interpreter."""

import pytest
import torch
from torch.testing import assert_close

import torchbounds as tb
from tests.kernels.cases import (
    BALL,
    CAPPED,
    CASES,
    assert_all_close,
    is_tabulated,
    reference,
    results,
    weights,
)
from torchbounds.kernels import dispatch, tables
from torchbounds.kernels.runner import Runner


@pytest.fixture
def launched(monkeypatch):
    """The programs that have run, and the tables that were built."""
    found = {"programs": [], "tables": []}
    forward, build = Runner.forward, tables.Interpolant.__init__
    monkeypatch.setattr(Runner, "forward", lambda *a: found["programs"].append(1) or forward(*a))
    monkeypatch.setattr(
        tables.Interpolant, "__init__", lambda *a: found["tables"].append(1) or build(*a)
    )
    return found


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    ("dtype", "in_values", "in_gradients"),
    [(torch.float64, 1e-9, 1e-7), (torch.float32, 2e-6, 1e-4)],
)
def test_values_and_gradients(fused, name, dtype, in_values, in_gradients, launched):
    theta = weights(CASES[name][2], dtype).to(fused)
    values, gradients = results(name, theta)
    assert launched["programs"]
    assert bool(launched["tables"]) == is_tabulated(name)
    expected = reference(name, theta)
    assert_all_close(values, expected[0], in_values)
    assert_all_close(gradients, expected[1], in_gradients)


def test_each_weights_own_outputs_of_a_table(fused, launched):
    theta = weights(CAPPED[2]).to(fused)
    found, expected = results("capped", theta), reference("capped", theta)
    assert launched["tables"]
    assert_all_close(found[0], expected[0], 2e-6)
    assert_all_close(found[1], expected[1], 1e-4)


@pytest.mark.parametrize("name", ["gaussian", "laplace", "laplace table", "spike", "tree"])
@pytest.mark.parametrize("form", ["transposed", "strided", "float16", "bfloat16"])
def test_any_layout_and_half_precision(fused, name, form):
    theta = weights(CASES[name][2], torch.float32).to(fused)
    if form == "transposed":
        theta = theta.mT.contiguous().mT
    elif form == "strided":
        theta = theta.repeat_interleave(3, -1)[..., ::3]
    else:
        theta = theta.to(getattr(torch, form))
    values = results(name, theta)[0]
    assert values[0].dtype == torch.float32
    assert_all_close(values, reference(name, theta)[0], 2e-6)


@pytest.mark.parametrize(
    "name", ["gaussian", "student-t", "laplace", "laplace table", "spike", "tree"]
)
@pytest.mark.parametrize("bad", [torch.nan, -torch.inf])
def test_a_bad_row_is_named(fused, name, bad):
    theta = weights(CASES[name][2], torch.float32).to(fused)
    theta[4, ..., 2] = bad
    with pytest.raises(ValueError, match="row 4 holds"):
        results(name, theta)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 2e-6)])
@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e6])
def test_the_laplace_search_converges_on_extreme_rows(fused, dtype, tolerance, scale):
    theta = (weights((240, 5)) * 10 ** (12 * torch.rand(240, 1) - 6 + torch.randn(240, 5))).to(
        dtype
    )
    horizon = torch.where(torch.rand(240, 1) < 0.3, 0, 10 ** (12 * torch.rand(240, 1)))
    arguments = tb.Laplace(scale), theta.to(fused), tb.Design.ball(horizon, tb.Linear())
    found = tb.regret_bound(*arguments).value.double().cpu()
    with dispatch.using("reference"):
        expected = tb.regret_bound(arguments[0], theta.double(), arguments[2]).value
    assert_close(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    "name", ["gaussian", "laplace", "student-t", "spike", "tree", "large tree"]
)
@pytest.mark.parametrize("vectorize", [False, True])
def test_hessians_pass_through_the_kernels(name, vectorize):
    family, values, shape, design, _ = CASES[name]
    theta = weights(shape)

    def total(x):
        # θ and the prior both depend on x, which a careless replay would count twice.
        stretched = theta * x[0]
        prior = family(values[0] * x[1], *(value * x[0] for value in values[1:]))
        return tb.regret_bound(prior, stretched, design).kl.sum()

    def derivatives(backend):
        x = torch.ones(2, dtype=torch.float64)
        with dispatch.using(backend):
            functional = torch.autograd.functional
            return [
                f(total, x, vectorize=vectorize) for f in (functional.jacobian, functional.hessian)
            ]

    assert_all_close(derivatives("cpu"), derivatives("reference"), 1e-8)


def test_large_inputs_are_fused_without_asking_and_small_ones_are_not(launched):
    tb.regret_bound(tb.Laplace(1.0), torch.randn(10, 10), BALL)
    assert not launched["programs"]
    tb.regret_bound(tb.Laplace(1.0), torch.randn(1024, 64), BALL)
    assert len(launched["programs"]) == 1


@pytest.mark.parametrize("borrow_openmp", [True, False])
def test_results_do_not_depend_on_the_number_of_threads(borrow_openmp, monkeypatch):
    if not borrow_openmp:
        monkeypatch.setattr(dispatch.load("cpu", "threads"), "_openmp", None)
    theta, before = weights((20_001, 19), torch.float32), torch.get_num_threads()
    found = []
    for threads in 1, 3, before:
        torch.set_num_threads(threads)
        found.append(results("gaussian per feature", theta))
    assert_close(found[0], found[1], rtol=1e-12, atol=0)
