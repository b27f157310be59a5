import copy
import io
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from scipy import integrate, optimize, special, stats
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.testing import assert_close

import torchbounds as tb
from torchbounds.nn import Stochastic, certify_risk, stochastic


def network():
    return nn.Sequential(nn.Conv1d(2, 3, 2), nn.Flatten(), nn.Tanh(), nn.Linear(9, 2))


X, Y = torch.randn(8, 2, 4, generator=torch.Generator().manual_seed(0)), torch.arange(8) % 2


def moved(prior, module=None):
    """A wrapped module after some training, and each parameter's move and width."""
    module = module or network()
    before, model = copy.deepcopy(module), Stochastic(module, prior, width=0.1)
    with torch.no_grad():
        for parameter in (*module.parameters(), *model.log_widths):
            parameter.add_(0.2 * torch.randn_like(parameter) * parameter.requires_grad)
    moves = {name: x - before.get_parameter(name) for name, x in module.named_parameters()}
    return model, {name: (moves[name], width) for name, width in model.widths().items()}


def gaussian_kl(pair, scale):
    return kl_divergence(Normal(*pair), Normal(0.0, scale)).sum()


def loss(model, x=X, y=Y):
    return nn.functional.cross_entropy(model(x), y) + getattr(model, "_orig_mod", model).kl() / 100


@pytest.mark.parametrize("small", [1, 2**16])
def test_the_kl_and_its_gradients_are_those_of_each_move(small, monkeypatch):
    monkeypatch.setattr(stochastic, "_SMALL", small)
    scales = torch.rand(3, 2, 2) + 0.5
    priors = {"": tb.Gaussian(0.3), "3": tb.Gaussian(2.0), "0.weight": tb.Gaussian(scales)}
    model, pairs = moved(priors)
    expected = sum(map(gaussian_kl, pairs.values(), [scales, 0.3, 2.0, 2.0]))
    assert_close(model.kl(), expected)
    parameters = list(model.parameters())
    assert_close(*(torch.autograd.grad(kl, parameters) for kl in (model.kl(), expected)))


@pytest.mark.parametrize(
    ("prior", "density"),
    [(tb.Laplace(0.3), stats.laplace(0, 0.3)), (tb.StudentT(3.0, 0.3), stats.t(3, 0, 0.3))],
)
def test_other_families_against_quadrature(prior, density):
    model, pairs = moved(prior, nn.Linear(1, 2, bias=False))
    expected = 0.0
    for move, width in torch.cat(pairs["weight"], 1).tolist():
        q = stats.norm(move, width)
        cross = integrate.quad(lambda w, q=q: q.pdf(w) * density.logpdf(w), -3, 3, points=[0])[0]
        expected -= cross + q.entropy()
    assert model.kl().item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("prior", "density", "least"),
    [
        (tb.Laplace(1.0), lambda w: math.exp(-w) / 2, 0.05),
        (
            tb.Horseshoe(1.0),
            lambda w: special.hyperu(1, 1, w * w / 2) / (2 * math.pi**3) ** 0.5,
            0.29,
        ),
    ],
)
def test_what_the_manual_says_an_unmoved_weight_pays(prior, density, least):
    def kl(width):
        q = stats.halfnorm(0, width)
        cross = integrate.quad(lambda w: q.pdf(w) * math.log(density(w)), 0, 12)[0]
        return -cross - stats.norm(0, width).entropy()

    best = optimize.minimize_scalar(kl, bounds=(0.5, 2), options={"xatol": 0.01})
    assert round(best.fun, 2) == least
    assert Stochastic(nn.Linear(9, 1), prior, best.x).kl().item() == pytest.approx(
        10 * best.fun, abs=2e-3
    )


@pytest.mark.parametrize("mixed", [False, True])
def test_a_weight_that_is_drawn_pays_for_the_slab_even_at_zero(mixed):
    prior = tb.SpikeAndSlab(0.99, 0.5)
    model = Stochastic(
        nn.Linear(3, 1), tb.Mixture([0.5, 0.5], [prior] * 2) if mixed else prior, 0.5
    )
    assert model.kl().item() == pytest.approx(4 * math.log(100), rel=1e-4)


def test_a_call_draws_from_q_and_q_starts_at_the_prior():
    layer = nn.Linear(4000, 1, bias=False)
    model, x = Stochastic(layer, tb.Gaussian(0.3)).eval(), torch.eye(4000)
    first, second = ((model(x)[:, 0] - layer.weight[0]).detach() for _ in range(2))
    assert stats.kstest(first, stats.norm(0, 0.3).cdf).pvalue > 0.01
    assert abs(stats.pearsonr(first, second).statistic) < 0.06
    assert model.kl().item() == pytest.approx(0, abs=1e-3)


def test_tied_weights_share_a_draw_and_frozen_ones_have_none():
    first, second = nn.Linear(1, 1, bias=False), nn.Linear(1, 1)
    second.weight = first.weight
    second.bias.requires_grad_(False).fill_(-7)
    model = Stochastic(nn.Sequential(first, second), tb.Gaussian(5.0))
    assert list(model.widths()) == ["0.weight"]
    assert min(model(torch.ones(1, 1)) for _ in range(30)) >= -7
    assert model(torch.zeros(1, 1)) == -7


def test_a_tunable_prior_learns_the_scale_of_the_moves():
    tunable = tb.Tunable(tb.Gaussian(1.0))
    model, pairs = moved(tunable)
    assert tunable.raw_scale in set(model.parameters())
    optimizer = torch.optim.LBFGS(tunable.parameters(), line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        (kl := model.kl()).backward()
        return kl

    optimizer.step(closure)
    squares = torch.cat([(move**2 + width**2).flatten() for move, width in pairs.values()])
    assert tunable().scale.item() == pytest.approx(squares.mean().sqrt().item(), rel=1e-3)


def test_a_state_dict_carries_the_origin_and_the_commitment():
    def build():
        module = network()
        module[0].requires_grad_(False)
        return module

    model, _ = moved(tb.Tunable(tb.Laplace(0.5)), build())
    torch.save(model.state_dict(), file := io.BytesIO())
    other = Stochastic(build(), tb.Tunable(tb.Laplace(3.0)))
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert other.kl() == model.kl()
    first, second = (certify_risk(m, (X, Y), passes=1).kl for m in (model, other.double()))
    assert first == pytest.approx(second, rel=1e-6)


def test_autocast_and_half_precision_leave_the_kl_in_float32():
    model, _ = moved(tb.Laplace(0.5))
    with torch.autocast("cpu", torch.bfloat16):
        output, kl = model(X), model.kl()
    assert (output.dtype, kl) == (torch.bfloat16, model.kl())
    half = Stochastic(network().bfloat16(), tb.Gaussian(0.1))
    loss(half, X.bfloat16()).backward()
    assert {x.grad.dtype for x in half.log_widths} == {half.kl().dtype} == {torch.float32}


def gradients(model, step):
    torch.manual_seed(1)
    return torch.autograd.grad(step(model), list(model.parameters()))


def test_a_step_compiles_whole():
    model, _ = moved({"0": tb.Laplace(0.5), "3": tb.Tunable(tb.Gaussian(0.5))})
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    assert_close(gradients(model, compiled), gradients(model, loss))
    assert certify_risk(torch.compile(model), (X, Y), passes=1).samples == 8


on_linux = pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")


@on_linux
@pytest.mark.parametrize("find_unused", [False, True])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_in_distributed_data_parallel(is_compiled, find_unused, monkeypatch, tmp_path):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    module = network()
    module[3].unused = nn.Linear(1, 1)  # which only the KL reaches, like the Tunable
    model, _ = moved(tb.Tunable(tb.Gaussian(0.5)), module)
    expected = gradients(model, loss)
    dist.init_process_group("gloo", f"file://{tmp_path}/meet", world_size=1, rank=0)
    try:
        inner = torch.compile(model, backend="aot_eager") if is_compiled else model
        parallel = nn.parallel.DistributedDataParallel(inner, find_unused_parameters=find_unused)
        for _ in range(2):  # The second step fails if the first left any parameter out.
            torch.manual_seed(1)
            parallel.zero_grad()
            (nn.functional.cross_entropy(parallel(X), Y) + model.kl() / 100).backward()
        assert_close([x.grad for x in model.parameters()], expected)
        assert certify_risk(parallel, (X, Y), passes=1).samples == 8
    finally:
        dist.destroy_process_group()


@on_linux
def test_ranks_share_one_prior_without_broadcast_buffers(monkeypatch, tmp_path):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    command = [sys.executable, Path(__file__).with_name("rank.py")]
    ranks = [subprocess.Popen([*command, rank, tmp_path], stdout=subprocess.PIPE) for rank in "01"]
    try:
        kls = [float(rank.communicate(timeout=120)[0]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert kls == pytest.approx([0, 0], abs=1e-6)


@pytest.mark.parametrize(
    ("prior", "width", "message"),
    [
        ({"0": tb.Gaussian(1.0)}, None, "3.weight needs a Prior"),
        ({"": tb.Gaussian(1.0), "fc": tb.Gaussian(1.0)}, None, "prior names 'fc'"),
        ("gaussian", None, "needs a Prior"),
        (tb.Gaussian(torch.ones(5)), None, r"0.weight, of shape \(3, 2, 2\)"),
        (tb.Gaussian(torch.ones(7, 1, 1, 1)), None, "its prior is for weights of shape"),
        (tb.Gaussian(1.0), 0.0, "width must be positive"),
        (tb.Gaussian(1.0), torch.ones(5), "its width has shape"),
    ],
)
def test_bad_arguments(prior, width, message):
    with pytest.raises(ValueError, match=message):
        Stochastic(network(), prior, width)
