"""Tensors that are not plain memory, and modes in which a kernel's work would be missed."""

import multiprocessing
import sys
import threading

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

import torchbounds as tb
from tests.kernels.cases import BALL, CASES, results, weights
from torchbounds.kernels import dispatch, fusion
from torchbounds.numerics.tensors import is_plain_memory

H = 200 / 4


def gaussian_bound(theta, loc=0.0):
    """The closed form for a scale of 1, under BALL."""
    n = theta.shape[-1]
    return (theta.double() - loc).square().sum(-1) / 2 + n / 2 * torch.log1p(torch.tensor(H / n))


def negated(x):
    """x, as a view whose memory holds −x."""
    view = torch.complex(torch.zeros_like(x), -x).conj().imag
    assert view.is_neg()
    return view


def test_only_plain_memory_is_read():
    x = torch.ones(2, 2)
    with torch.inference_mode():
        inferred = x + 1
    assert all(map(is_plain_memory, [x, x.T, x.half(), torch.nn.Parameter(x), inferred]))
    odd = negated(x), x.to_sparse(), x.to("meta"), TwoTensor(x, x), torch._efficientzerotensor(2)
    assert not any(map(is_plain_memory, [*odd, torch._to_functional_tensor(x), x.numpy()]))


@pytest.mark.parametrize("which", ["theta", "loc", "upstream"])
def test_a_lazily_negated_view_keeps_its_sign(which, device):
    tensors = {
        "theta": torch.randn(64, 128, device=device) + 3,
        "loc": torch.full((128,), 3.0, dtype=torch.float64, device=device),
        "upstream": torch.rand(64, device=device) + 1,
    }
    tensors[which] = negated(tensors[which])
    theta, loc, upstream = tensors.values()
    value = tb.regret_bound(tb.Gaussian(1.0, loc), theta.requires_grad_(), BALL).value
    assert_close(value, gaussian_bound(theta, loc).float(), rtol=2e-6, atol=0)
    (gradient,) = torch.autograd.grad(value, theta, upstream)
    assert_close(gradient, ((theta - loc) * upstream[:, None]).float())


def test_tune_and_evaluate_keep_that_sign_too():
    theta, prior = torch.randn(500, 64) + 3, tb.Gaussian(1.0, loc=3.0)
    mean = gaussian_bound(theta, 3.0).mean()
    assert_close(tb.evaluate(prior, negated(theta), BALL).mean, mean, rtol=2e-6, atol=0)
    assert_close(tb.tune(prior, negated(theta), BALL).prior.loc, theta.double().mean())


def test_a_subclass_with_no_memory_of_its_own_takes_the_reference():
    a, b = torch.randn(64, 128), torch.randn(64, 128)
    value = tb.regret_bound(tb.Gaussian(1.0), TwoTensor(a, b), BALL, check=False).value
    assert_close((value.a, value.b), (gaussian_bound(a).float(), gaussian_bound(b).float()))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("check", [False, True])
@pytest.mark.parametrize("prior", [tb.Gaussian(1.0), tb.Laplace(1.0)], ids=str)
@pytest.mark.parametrize(
    "trace",
    [
        lambda f, x: make_fx(f)(x),
        lambda f, x: make_fx(f, pre_dispatch=True)(x),
        lambda f, x: make_fx(f, tracing_mode="fake", _allow_non_fake_inputs=True)(x),
        lambda f, x: torch.jit.trace(f, x, check_trace=False),
    ],
    ids=["make_fx", "before dispatch", "on fake tensors", "jit"],
)
def test_a_traced_graph_serves_other_weights(trace, prior, check):
    def bound(theta):
        return tb.regret_bound(prior, theta, BALL, check=check).value

    # A search on zeros ends at once, and the graph must not.
    graph, other = trace(bound, torch.zeros(64, 64)), 0.5 * torch.randn(64, 64)
    assert_close(graph(other), bound(other), rtol=2e-6, atol=0)


def test_real_weights_give_a_shape_under_fake_tensors():
    prior, theta = tb.Laplace(1.0), torch.randn(64, 128)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert tb.regret_bound(prior, theta, BALL).value.shape == (64,)


def _spread_out(x):
    return x.repeat_interleave(2, -1)[..., ::2] if x.ndim else x


@pytest.mark.parametrize("name", ["gaussian per feature", "laplace table", "tree", "many tasks"])
@pytest.mark.parametrize(
    "relaid",
    [
        torch.Tensor.contiguous,
        _spread_out,
        lambda x: x.mT.contiguous().mT if x.ndim > 1 else x,
        lambda x: negated(x) if x.is_floating_point() and x.ndim > 1 else x,
    ],
    ids=["contiguous", "spread out", "transposed", "negated"],
)
def test_saved_tensors_may_come_back_in_any_layout(fused, name, relaid):
    theta = weights(CASES[name][2], torch.float32).to(fused)
    theta = torch.cat([theta, theta], -1)[..., : theta.shape[-1]]
    expected = results(name, theta)[1]
    with torch.autograd.graph.saved_tensors_hooks(lambda x: relaid(x.detach()), lambda x: x):
        found = results(name, theta)[1]
    assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["gaussian per feature", "laplace table", "many tasks"])
def test_deterministic_mode_gives_the_same_bits_each_time(fused, name, monkeypatch):
    rows = (300 if name == "many tasks" else 3000) if fused == "cuda" else 70
    theta = weights((rows, *CASES[name][2][1:]), torch.float32).to(fused)
    expected = results(name, theta)[1]
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (results(name, theta)[1] for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert_close(first, second, rtol=0, atol=0)
    assert_close(first, expected, rtol=1e-4, atol=1e-4)


def _bound_in_a_child():
    with dispatch.using("cpu"):
        tb.regret_bound(tb.Gaussian(torch.ones(5)), torch.ones(3, 5, dtype=torch.bfloat16), BALL)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_waits_for_another_threads_compile():
    holding = threading.Event()

    def compile_slowly():
        with fusion._tracing:
            holding.set()
            threading.Event().wait(0.3)

    threading.Thread(target=compile_slowly).start()
    holding.wait()
    child = multiprocessing.get_context("fork").Process(target=_bound_in_a_child)
    child.start()
    child.join(120)
    status = child.exitcode
    child.kill()
    assert status == 0
