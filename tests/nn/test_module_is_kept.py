"""Whatever a call does or raises, the module is afterwards as it was, and is trained rightly."""

import contextlib
import copy

import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import torchbounds as tb
from tests.nn.training import Calls, train, weights_of
from torchbounds.nn import Stochastic, certify_risk

X = torch.randn(20, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0).long()


class LowRank(nn.Linear):
    """Folds its adapter into its frozen weight in evaluation mode, as loralib's layers do."""

    def __init__(self, inputs=4, outputs=4):
        super().__init__(inputs, outputs, bias=False)
        self.requires_grad_(False)
        self.update, self.is_merged = nn.Parameter(torch.randn(outputs, inputs)), False

    def train(self, mode=True):
        super().train(mode)
        if self.is_merged == mode:
            self.weight.data += -self.update if mode else self.update
            self.is_merged = not mode
        return self

    def forward(self, x):
        return super().forward(x) + (0 if self.is_merged else x @ self.update.T)


def twice():
    return nn.Sequential(layer := nn.Linear(4, 4), nn.Tanh(), layer)


LAYERS = {
    "used twice": twice,
    "pruned": lambda: prune.l1_unstructured(nn.Linear(4, 4), "weight", 5),
    "an adapter": LowRank,
    "an LSTM": lambda: Calls(lambda self, x: self.lstm(x[None])[0][0], lstm=nn.LSTM(4, 4)),
    "mixed modes": lambda: nn.Sequential(nn.Dropout().eval(), nn.Linear(4, 4), nn.Dropout()),
}


def everything_in(module):
    def shown(value):
        if isinstance(value, torch.Tensor):
            return type(value), value.tolist(), id(value) if isinstance(value, nn.Parameter) else 0
        if isinstance(value, dict):
            return {key: shown(member) for key, member in value.items()}
        return list(map(shown, value)) if isinstance(value, list) else value

    return [shown(vars(part)) for part in module.modules()]


@pytest.mark.parametrize("failure", [None, KeyError, KeyboardInterrupt])
@pytest.mark.parametrize("name", LAYERS)
def test_the_module_is_as_it_was(name, failure):
    calls = []

    def call(self, x):
        scores = self.layer(x)
        calls.append(None)
        if failure and len(calls) > 6:  # which is in the midst of the draws
            raise failure
        return scores

    model = Stochastic(module := Calls(call, layer=LAYERS[name]()), tb.Gaussian(0.5))
    before = everything_in(module)
    for use in lambda: model(X), lambda: certify_risk(model, (X, Y), passes=2), lambda: model(X):
        with contextlib.suppress(KeyError, KeyboardInterrupt):
            use()
        assert everything_in(module) == before
    assert len(calls) > 6


def test_an_embedding_with_a_largest_norm_renormalises_only_its_draws():
    table = nn.Embedding.from_pretrained(torch.tensor([[3.0, 0], [0, 3]]), False, max_norm=1.0)
    found = certify_risk(Stochastic(table, tb.Gaussian(0.1)), (Y, Y), passes=2)
    assert (found.empirical, table.weight.sum()) == (0, 6)


def test_hooks_keep_their_order():
    layer = nn.Linear(4, 2)
    layer.register_forward_hook(lambda _, x, output: output + 1)
    layer.register_forward_hook(lambda _, x, output: 2 * output, prepend=True)
    model, expected = Stochastic(layer, tb.Gaussian(0.5)), layer(X)
    layer.register_forward_hook(lambda *_: None)
    certify_risk(model, (X, Y), passes=1)
    assert torch.equal(layer(X), expected)


def test_a_layer_that_is_used_twice_gets_one_draw_and_both_gradients():
    layer = nn.Linear(1, 1, bias=False)
    model = Stochastic(nn.Sequential(layer, layer), tb.Gaussian(1.0))
    torch.manual_seed(1)
    weight = layer.weight.item() + torch.randn(1, 1).item()
    torch.manual_seed(1)
    (output := model(torch.ones(1, 1))).backward()
    assert (output.item(), layer.weight.grad.item()) == pytest.approx((weight**2, 2 * weight))


def test_a_pruned_weight_follows_its_mean():
    layer = LAYERS["pruned"]()
    train(model := Stochastic(layer, tb.Gaussian(0.5)), 3, X, Y)(X)
    assert torch.equal(layer.weight, layer.weight_orig * layer.weight_mask)
    assert copy.deepcopy(model).kl() == model.kl()


@pytest.mark.parametrize("was_merged", [False, True])
@pytest.mark.parametrize("update", [0.0, 0.5])
def test_an_adapter_is_still_drawn_in_evaluation_mode(update, was_merged):
    layer = LowRank(1, 1)
    layer.weight.fill_(1 - update), nn.init.constant_(layer.update, update)
    model = Stochastic(nn.Sequential(layer).train(not was_merged), tb.Gaussian(1.0))
    assert model.training == layer.training == (not was_merged)
    assert model.eval()(torch.ones(1, 1)) != model(torch.ones(1, 1))
    assert not layer.training
    found = certify_risk(model.train(), (torch.ones(1, 1), torch.ones(1)))
    assert found.empirical == pytest.approx(stats.norm.cdf(-1), abs=0.004)
    assert (layer.weight.item(), layer.is_merged) == (1 - update, False)


def test_a_modules_own_evaluation_mode_is_used():
    class Flipping(nn.Linear):
        def train(self, mode=True):
            self.sign = -1 if mode else 1
            self.bias.requires_grad = mode
            return super().train(mode)

        def forward(self, x):
            return self.sign * super().forward(x)

    model = Stochastic(layer := Flipping(4, 2).train(), tb.Gaussian(1e-7))
    found = certify_risk(model, (X, Y), passes=1)
    assert (layer.sign, layer.bias.requires_grad) == (-1, True)
    assert found.empirical == (model.eval()(X).argmax(1) != Y).sum().item() / 20


def test_a_padding_row_is_never_drawn_moved_or_paid_for():
    table = nn.Embedding(3, 2, padding_idx=1)
    nn.init.ones_(table.weight)
    start, model = weights_of(table), Stochastic(table, tb.Gaussian(0.5), width=0.1)
    table.weight.data += 0.3  # as weight decay or a tied output layer would move it
    rows = model(torch.arange(3))
    assert torch.equal(rows[1], start["weight"][1])
    assert (rows[[0, 2]] != table.weight[[0, 2]]).all()
    assert model.widths()["weight"][1].tolist() == [0, 0]
    each = torch.distributions.kl_divergence(
        torch.distributions.Normal(0.3, 0.1), torch.distributions.Normal(0.0, 0.5)
    )
    assert_close(model.kl(), 4 * each)


@pytest.mark.parametrize(
    "prior", [tb.Laplace(0.1), tb.StudentT(4.0, 0.1), tb.SpikeAndSlab(0.5, 0.1)]
)
def test_a_table_pays_what_it_would_without_its_padding_row(prior):
    padded, plain = nn.EmbeddingBag(4, 3, padding_idx=-1), nn.EmbeddingBag(3, 3)
    models = Stochastic(padded, prior, 0.05), Stochastic(plain, prior, 0.05)
    assert_close(models[0].kl(), models[1].kl())
    assert not models[0](torch.tensor([[3, 3]])).any()


class Replay(torch.autograd.Function):
    """A checkpoint as other libraries write it."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.x = function, x.detach().requires_grad_()
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            ctx.function(ctx.x).backward(gradient)
        return None, ctx.x.grad


def modern(function, x):
    return checkpoint(function, x, use_reentrant=False)


def reentrant(function, x):
    return checkpoint(function, x, use_reentrant=True)


def plainly(function, x):
    return function(x)


CHECKPOINTS = {
    "modern": modern,
    "reentrant": reentrant,
    "another library's": Replay.apply,
    "nested": lambda f, x: modern(lambda h: modern(f, h), x),
    "nested in a reentrant one": lambda f, x: reentrant(lambda h: modern(f, h), x),
    "sequential": lambda f, x: checkpoint_sequential([f, torch.clone], 2, x, use_reentrant=False),
}


def blocks(inside):
    def call(self, x):
        h = inside(self.block, inside(self.block, self.first(x)))  # one block in two checkpoints
        return {"logits": inside(lambda h: (h @ self.last).tanh(), h)}

    torch.manual_seed(0)
    block = nn.Sequential(LAYERS["pruned"](), nn.Tanh(), nn.Linear(4, 4))
    module = Calls(call, first=nn.Linear(4, 4), block=block, last=nn.Parameter(torch.randn(4, 2)))
    return Stochastic(module, tb.Gaussian(0.3))


def gradients(model, around=plainly):
    """Of a loss with two draws in it."""
    torch.manual_seed(1)
    x = X.clone().requires_grad_()
    sum(around(lambda x: model(x)["logits"], x).square().sum() for _ in range(2)).backward()
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize("around", [plainly, modern, reentrant])
@pytest.mark.parametrize("inside", [plainly, *CHECKPOINTS.values()], ids=["none", *CHECKPOINTS])
def test_checkpoints_change_no_gradient(inside, around):
    model = blocks(inside)
    before = everything_in(model.module)
    assert_close(gradients(model, around), gradients(blocks(plainly)))
    assert everything_in(model.module) == before


def test_nor_do_they_when_the_compiler_meets_a_break_inside_one():
    def broken(function, x):
        return modern(lambda h: (torch._dynamo.graph_break(), function(h))[1], x)

    (model := blocks(broken)).compile(backend="eager")
    assert_close(gradients(model), gradients(blocks(plainly)))


def test_a_side_result_of_a_checkpoint_gets_its_gradient():
    def gradient(inside):
        def call(self, x):
            def block(x):
                self.penalty = self.other(x).tanh().square().sum()
                return self.layer(x).tanh()

            return inside(block, x)

        torch.manual_seed(0)
        module = Calls(call, layer=nn.Linear(4, 2), other=nn.Linear(4, 2))
        Stochastic(module, tb.Gaussian(0.3))(X)
        return torch.autograd.grad(module.penalty, module.other.weight)

    assert_close(gradient(modern), gradient(plainly))


@pytest.mark.parametrize("inside", [modern, reentrant])
def test_an_error_in_a_recomputation_leaves_the_means_in_place(inside):
    calls = []

    def failing(function, x):
        def once(h):
            calls.append(None)
            return function(h) if len(calls) <= 3 else {}["full"]

        return inside(once, x)

    model = blocks(failing)
    before, loss = everything_in(model.module), model(X)["logits"].sum()
    with pytest.raises(KeyError, match="full"):
        loss.backward()
    assert everything_in(model.module) == before


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("inside", [modern, reentrant])
def test_a_module_with_checkpoints_is_certified(inside):
    errors = [certify_risk(blocks(way), (X, Y), passes=30).empirical for way in (inside, plainly)]
    assert errors[0] == pytest.approx(errors[1], abs=0.1)
