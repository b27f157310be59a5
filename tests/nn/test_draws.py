"""What no draw affects is computed once an example, in calls that fit in memory."""

import pytest
import torch
from scipy import stats
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import torchbounds as tb
from tests.nn.training import Calls
from torchbounds.nn import Stochastic, certify_risk, room

X = torch.randn(30, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0).long()


class Sines(TorchDispatchMode):
    """Notes the true size of each `sin`, and runs out of memory above `limit`."""

    def __init__(self, limit=float("inf"), error=None):
        super().__init__()
        self.sizes, self.limit, self.error = [], limit, error

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.sin.default:
            if args[0].numel() > self.limit:
                raise self.error
            self.sizes.append(args[0].numel())
        return func(*args, **kwargs or {})


class Unbatchable(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()


def frozen(before):
    return Calls(
        lambda self, x: self.layer(before(x)).sin(), layer=nn.Linear(4, 4).requires_grad_(False)
    )


def through_an_lstm():
    lstm = nn.LSTM(4, 4).requires_grad_(False)
    return Calls(lambda self, x: self.lstm(x[None])[0][0].sin(), lstm=lstm)


def checked(scores):
    assert scores.isfinite().all()
    return scores


BACKBONES = {
    "plain": lambda: frozen(lambda x: x),
    "a branch": lambda: frozen(lambda x: x if x[0, 1] > 0 else -2 * x),
    "a number that is read": lambda: frozen(lambda x: x * x.abs().max().item()),
    "a ragged step": lambda: frozen(lambda x: x + x[x > 0].sum()),
    "NumPy": lambda: frozen(lambda x: torch.from_numpy(x.numpy() ** 2)),
    "an old Function": lambda: frozen(Unbatchable.apply),
    "an LSTM": through_an_lstm,
}


@pytest.mark.parametrize(
    ("name", "after"), [*((name, lambda scores: scores) for name in BACKBONES), ("plain", checked)]
)
def test_a_frozen_backbone_runs_once_an_example(name, after):
    backbone, head = BACKBONES[name](), nn.Linear(4, 1, bias=False)
    module = Calls(lambda self, x: after(self.head(self.backbone(x))), backbone=backbone, head=head)
    with torch.no_grad():
        features = torch.cat([backbone(row[None]) for row in X])
        margins = (2 * Y - 1) * head(features)[:, 0] / (0.2 * features.norm(dim=1))
    with Sines() as sines:
        found = certify_risk(Stochastic(module, tb.Gaussian(0.2)), (X, Y), passes=40)
    assert 30 <= sum(sines.sizes) / 4 <= 40
    errors = stats.norm.cdf(-margins)
    spread = (errors * (1 - errors)).sum() ** 0.5 / 30 / 40**0.5
    assert found.empirical == pytest.approx(errors.mean(), abs=4 * spread)


def added(features, scores):
    total = features[:, :1].clone()
    total += scores
    return total


def written(features, scores):
    total = torch.zeros(1, 2)
    total[:, 1] = scores[:, 0]
    total.add_(features[:, :1] * torch.arange(2))
    return total


def seen_through_a_view(features, scores):
    total = features[:, :1].clone()
    view = total[0]
    total += scores
    return view


@pytest.mark.parametrize(
    ("add", "is_batched"), [(added, True), (written, True), (seen_through_a_view, False)]
)
def test_drawn_values_may_be_added_in_place_to_undrawn_ones(add, is_batched):
    module = Calls(lambda self, x: add(x.sin(), self.head(x)), head=nn.Linear(4, 1, bias=False))
    module.head.weight.data = torch.tensor([[0.0, 1.0, 0.0, 0.0]])
    with Sines() as sines:
        found = certify_risk(Stochastic(module, tb.Gaussian(1e-7)), (X, Y), passes=3)
    assert found.empirical == ((X[:, 0].sin() + X[:, 1] > 0) != Y).sum().item() / 30
    assert (len(sines.sizes) < 30) == is_batched


def test_examples_that_take_the_same_branch_share_a_call():
    model = Stochastic(nn.Sequential(BACKBONES["a branch"](), nn.Linear(4, 2)), tb.Gaussian(0.2))
    with Sines() as sines:
        certify_risk(model, (X, Y), passes=5)
    positive = (X[:, 1] > 0).sum().item()
    assert sorted(sines.sizes)[-2:] == sorted([4 * positive, 4 * (30 - positive)])


def test_a_frozen_layer_with_randomness_of_its_own_is_run_for_every_draw():
    noisy = frozen(lambda x: x + 1e3 * torch.randn_like(x))
    module = Calls(
        lambda self, x: checked(self.head(self.noisy(x))), noisy=noisy, head=nn.Linear(4, 1, False)
    )
    found = certify_risk(Stochastic(module, tb.Gaussian(1e-6)), (X[:1], Y[:1]), passes=400)
    assert found.empirical == pytest.approx(0.5, abs=0.1)


def test_no_example_sees_another():
    module = Calls(lambda self, x: self.head(x - x.mean(0)), head=nn.Linear(4, 1, bias=False))
    assert certify_risk(Stochastic(module, tb.Gaussian(0.2)), (X, Y), passes=3).empirical == 1


def test_looked_up_rows_are_drawn_as_the_whole_table_would_be():
    table = nn.Embedding(50_000, 1, padding_idx=0)
    nn.init.constant_(table.weight[1:], 1.0)
    model = Stochastic(Calls(lambda self, x: self.table(x).sum(1), table=table), tb.Gaussian(2.0))
    # w₇ + w₇ + w₉ has mean 3 and variance 4 (2² + 1).
    found = certify_risk(model, (torch.tensor([[7, 0, 9, 7, 0]]), torch.ones(1)))
    assert found.empirical == pytest.approx(stats.norm.cdf(-3 / 20**0.5), abs=0.004)


def wide_activations():
    def call(self, x):
        return self.head(x).expand(1, 10_000).sin().mean(1) + 1e3 * x[:, 0]

    return Stochastic(Calls(call, head=nn.Linear(4, 1)), tb.Gaussian(0.1))


def test_calls_are_sized_by_their_activations(monkeypatch):
    monkeypatch.setattr(room, "_HOST_BYTES", 10**6)
    with Sines() as sines:
        found = certify_risk(wide_activations(), (X, Y), passes=7)
    assert 10**6 / 4 < 4 * max(sines.sizes) <= 10**6
    assert (found.samples, found.empirical) == (210, 0)


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("full"), RuntimeError("DefaultCPUAllocator: can't allocate memory")],
)
def test_calls_are_halved_when_memory_runs_out(error):
    with Sines(50_000, error) as sines:
        found = certify_risk(wide_activations(), (X, 1 - Y), passes=7)
    assert max(sines.sizes) > 20_000
    assert (found.samples, found.empirical) == (210, 1)  # so each draw is counted once
    with Sines(9999, error), pytest.raises(RuntimeError, match="memory"):
        certify_risk(wide_activations(), (X, Y), passes=7)


@pytest.mark.parametrize(
    "how", [torch.Tensor.requires_grad_, lambda x: setattr(x, "requires_grad", True)]
)
def test_a_hook_may_ask_for_an_activations_gradient(how):
    network = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 2))
    network[0].register_forward_hook(lambda layer, x, output: how(output))
    found = certify_risk(Stochastic(network, tb.Gaussian(1e-7)), (X, Y), passes=2)
    assert found.empirical == (network(X).argmax(1) != Y).sum().item() / 30


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "build",
    [
        lambda: Calls(lambda self, x: self.lstm(x[None])[0][0], lstm=nn.LSTM(4, 2)),
        lambda: nn.Sequential(torch.jit.script(nn.Linear(4, 2))),
        lambda: nn.Sequential(
            nn.Unflatten(1, (2, 2)),
            nn.TransformerEncoderLayer(2, 1, 4, batch_first=True),
            nn.Flatten(),
            nn.Linear(4, 2),
        ),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 2)),
    ],
    ids=["an LSTM", "TorchScript", "attention", "a parametrization"],
)
def test_narrow_draws_err_where_the_means_do(build):
    model = Stochastic(network := build().eval(), tb.Gaussian(1e-7))
    model(X)
    found = certify_risk(model, (X, Y), passes=2)
    assert found.empirical == (network(X).argmax(1) != Y).sum().item() / 30
