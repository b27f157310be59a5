"""The shape of a call: few operations, at most one read, and whole graphs."""

import functools
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import torchbounds as tb
from scripts.benchmarks.counting import counting
from scripts.benchmarks.families import BALL, PLAIN_DESIGNS, families, layer, shaped
from torchbounds.kernels import dispatch, tables

GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")
NAMES = list(families(1))


def call(name, kind, theta):
    prior, (design, method) = families(theta.shape[-1])[name].to(theta.device), PLAIN_DESIGNS[kind]
    return functools.partial(tb.regret_bound, prior, shaped(prior, theta), design, method=method)


def test_the_counter_sees_operations_and_reads():
    x = torch.ones(3)
    with counting("cpu") as counts:
        (x + x).sum().item(), x.tolist(), bool(x[0])
    assert counts.operations[:2] == ["add", "sum"]
    assert len(counts.reads) == 3


@pytest.mark.parametrize("kind", PLAIN_DESIGNS)
@pytest.mark.parametrize("name", NAMES)
def test_a_warm_call_is_a_few_operations_and_one_read(fused, name, kind, monkeypatch):
    monkeypatch.setitem(tables._GRIDS, "cpu", functools.cache(tables._grid))  # They get zeroed.
    bound = call(name, kind, torch.randn(4096, 256, device=fused))
    launcher = dispatch.load("cuda", "launch")

    def launch_nothing(kernel, grid, like, *arguments, **options):
        """The interpreter would take minutes. A route may not depend on a value anyway."""
        for tensor in filter(torch.is_tensor, arguments):
            if tensor.numel() == len(tensor) >= 512:
                tensor.zero_()  # so that the check finds a number for each row

    with mock.patch.object(launcher, "launch", launcher.launch if GPU else launch_nothing):
        bound(check=False)
        with counting(fused) as unchecked:
            bound(check=False)
        with counting(fused) as checked:
            assert bound().value.shape[0] in (512, 4096)
    assert "kernel" in checked.operations
    # A low-rank factor is decomposed by LAPACK or cuSOLVER, outside any kernel.
    assert len(checked.operations) <= (70 if name == "low-rank-gaussian" else 40), (
        checked.operations
    )
    assert (len(checked.reads), unchecked.reads) == (1, [])


@pytest.mark.parametrize("name", ["gaussian", "laplace", "horseshoe"])
def test_a_classifier_far_below_guessing_tries_no_shrinking(name):
    theta, prior = torch.randn(4096, 16), families(16)[name]

    def counted(likelihood):
        design = tb.Design.standardized(10**4, likelihood)
        tb.regret_bound(prior, theta, design, method="tight")
        with counting("cpu") as counts:
            tb.regret_bound(prior, theta, design, method="tight")
        return counts

    plain, classifier = counted(tb.Linear(2.0)), counted(tb.Logistic())
    assert len(classifier.reads) == len(plain.reads) + 1
    # One more summarises each row, and one more rounds the result.
    assert classifier.operations.count("kernel") <= plain.operations.count("kernel") + 2


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", NAMES)
def test_unchecked_a_bad_row_is_nan_and_the_others_are_kept(name, backend, device):
    prior = families(5)[name]
    theta = shaped(prior, torch.randn(40, 5, device=device))[:5]
    phi = torch.full_like(theta, 0.3)
    with dispatch.using("reference"):
        good = tb.regret_bound(prior, theta, BALL).value, tb.kl_divergence(prior, theta, phi)
    theta[1, ..., 2], theta[2, ..., 0] = torch.nan, -torch.inf
    phi[3, ..., 1], phi[4, ..., 4] = 0.0, -0.3
    with dispatch.using(backend):
        value = tb.regret_bound(prior, theta, BALL, check=False).value
        kl = tb.kl_divergence(prior, theta, phi, check=False)
    good[0][1:3], good[1][1:] = torch.nan, torch.nan
    assert_close((value, kl), good, rtol=1e-4, atol=5e-4, equal_nan=True)


def training_step(name, device):
    """A loss with gradients in a layer and in every hyperparameter, and those inputs."""
    template = families(64)[name].to(device)
    values = {key: value.clone().requires_grad_() for key, value, _ in template._hyperparameters()}
    prior = template._map(lambda key, *_: values[key])
    theta, phi = (shaped(prior, x.to(device)).requires_grad_() for x in layer((64, 64)))

    def loss(theta, phi):
        kl = tb.kl_divergence(prior, theta, phi, check=False).sum()
        return kl + tb.regret_bound(prior, theta, BALL, check=False).value.sum()

    return loss, [theta, phi, *values.values()]


def with_gradients(loss, inputs):
    value = loss(*inputs[:2])
    return value.detach(), *torch.autograd.grad(value, inputs)


@pytest.mark.parametrize(
    ("name", "backend"), [*((name, "aot_eager") for name in NAMES), ("horseshoe", "inductor")]
)
def test_every_family_compiles_to_one_graph(name, backend, device):
    torch.compiler.reset()
    loss, inputs = training_step(name, device)
    whole = torch.compile(loss, fullgraph=True, backend=backend)
    assert_close(with_gradients(whole, inputs), with_gradients(loss, inputs), rtol=1e-5, atol=1e-5)


def test_compiled_code_takes_other_sizes_and_other_values():
    torch.compiler.reset()

    def bound(prior, theta):
        found = tb.regret_bound(prior, theta, BALL)
        return found.value, found.phi

    whole = torch.compile(bound, fullgraph=True, backend="aot_eager", dynamic=True)
    for scale, shape in (0.5, (7, 5)), (2.0, (300, 19)), (1.0, (1, 4)):
        arguments = tb.Laplace(scale), torch.randn(shape, dtype=torch.float64)
        assert_close(whole(*arguments), bound(*arguments))
    theta = torch.randn(3, 4, 2, dtype=torch.float64)
    for groups in [[0, 0, 2, 2]], [[2, 0, 0, 0]]:
        prior = tb.HierarchicalGaussian([1.0, 2.0, 0.3], groups)
        assert_close(whole(prior, theta), bound(prior, theta))


def test_compiled_code_tells_wrapped_distributions_apart():
    torch.compiler.reset()

    def kl(distribution, scale):
        return tb.regret_bound(tb.Wrapped(distribution, scale), torch.ones(3), BALL).kl

    whole = torch.compile(kl, fullgraph=True, backend="aot_eager")
    for width in 1.0, 3.0:
        arguments = torch.distributions.Cauchy(0.0, width), torch.tensor(2.0)
        assert_close(whole(*arguments), kl(*arguments))


@needs_gpu
@pytest.mark.parametrize("name", NAMES)
def test_a_training_step_is_captured_in_a_cuda_graph(name):
    loss, inputs = training_step(name, "cuda")
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        with_gradients(loss, inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        captured = with_gradients(loss, inputs)
    with torch.no_grad():
        inputs[0].mul_(-3), inputs[-1].mul_(1.5)
    graph.replay()
    assert_close(captured, with_gradients(loss, inputs), rtol=1e-5, atol=1e-5)


@needs_gpu
def test_a_graph_also_takes_a_prior_that_is_on_the_host():
    prior, theta = tb.Laplace(torch.rand(64) + 0.5, 0.1), torch.randn(64, 64, device="cuda")
    tb.regret_bound(prior, theta, BALL)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        value = tb.regret_bound(prior, theta, BALL, check=False).value
    theta.mul_(2)
    graph.replay()
    assert_close(value, tb.regret_bound(prior, theta, BALL).value)


@needs_gpu
@pytest.mark.parametrize("name", ["gaussian", "laplace", "student-t", "spike-and-slab"])
@pytest.mark.parametrize("rows", [1, 3])
def test_a_few_long_rows_are_shared_by_the_whole_card(name, rows):
    theta = torch.randn(rows, 3_000_017)
    found = []
    for weights in theta.cuda().requires_grad_(), theta.double().requires_grad_():
        value = tb.regret_bound(families(1)[name], weights, BALL).value
        found.append(
            [x.cpu().double() for x in (value, *torch.autograd.grad(value.sum(), weights))]
        )
    assert_close(found[0][0], found[1][0], rtol=2e-6, atol=0)
    assert_close(found[0][1], found[1][1], rtol=1e-4, atol=1e-4)
