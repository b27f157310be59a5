import copy
import io

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import torchbounds as tb
from tests.finetunes.networks import finetunes, network
from torchbounds.nn import Adapted, Stochastic, certify_risk


@pytest.fixture
def base():
    return network()


@pytest.fixture
def prior(base):
    return tb.nn.tune(base, finetunes(base, frozen=["1.bias"]), rank=3).prior


def moved(model):
    for coordinates in model.shared, model.residual:
        coordinates.data.normal_()
    return model


def test_the_weights_are_the_priors_map_of_the_coordinates(base, prior, device):
    before = copy.deepcopy(base.to(device))
    model, x = Adapted(base, prior, scale=2.0), torch.randn(5, 12, device=device)
    assert model.penalty() == 0
    z, noise = moved(model).shared.detach().cpu(), model.residual.detach().cpu()
    expected, start = copy.deepcopy(base), 0
    for name, scale in prior.scales.items():
        weight = expected.get_parameter(name).data
        own = noise[start : (start := start + weight.numel())].view_as(weight)
        shared = sum(a * b for a, b in zip(z, prior.directions[name], strict=True))
        weight += (prior.mean[name] + 2 * (shared + scale * own)).to(device)
    torch.testing.assert_close(model(x), expected(x))
    torch.testing.assert_close(model.merged().state_dict(), expected.state_dict())
    assert all(weight.requires_grad for weight in model.merged().parameters())
    assert model.penalty().item() == pytest.approx((z @ z + noise @ noise).item() / 2)
    model.train()(x).sum().backward()
    torch.testing.assert_close(base.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert all(x.requires_grad and x.grad is None for x in base.parameters())
    assert not base.training


def test_training_reaches_the_posterior_mean_of_a_linear_model():
    base = nn.Linear(30, 1, bias=False).double()
    prior = tb.nn.tune(base, finetunes(base.float(), noise=0.05, shared=0.2), rank=2).prior
    x, y, model = (
        torch.randn(12, 30).double(),
        torch.randn(12).double(),
        Adapted(base.double(), prior),
    )
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=200, line_search_fn="strong_wolfe")

    def loss():
        optimizer.zero_grad()
        (total := (model(x)[:, 0] - y).square().sum() / 2 + model.penalty()).backward()
        return total

    optimizer.step(loss)
    mean, f = base.weight[0] + prior.vectors[0], prior.vectors[1:].double()
    covariance = f.T @ f + prior.scales["weight"] ** 2 * torch.eye(30)
    gain = covariance @ x.T @ (x @ covariance @ x.T + torch.eye(12)).inverse()
    expected = mean + gain @ (y - x @ mean)
    torch.testing.assert_close(model.merged().weight[0], expected, atol=1e-4, rtol=0)


def test_a_state_dict_loads_only_under_its_own_prior(base, prior):
    model, x, file = moved(Adapted(base, prior)), torch.randn(5, 12), io.BytesIO()
    torch.save(model.state_dict(), file)
    state, fresh = torch.load(io.BytesIO(file.getvalue())), Adapted(base, prior)
    fresh.load_state_dict(state)
    assert torch.equal(fresh(x), model(x))
    assert torch.equal(copy.deepcopy(model)(x), model(x))
    other = tb.nn.tune(base, finetunes(base, frozen=["1.bias"]), rank=3).prior
    for wrong in Adapted(base, other), Adapted(base, prior, scale=0.5):
        with pytest.raises(ValueError, match="another prior or another scale"):
            wrong.load_state_dict(state)


def test_precision(base, prior):
    model, x = moved(Adapted(base, prior)), torch.randn(5, 12)
    with torch.autocast("cpu"):
        assert torch.equal(model(x), model.merged()(x))
    torch.testing.assert_close(model(x), copy.deepcopy(model).double()(x.double()).float())
    narrow = Adapted(base.bfloat16(), prior)
    assert (narrow.residual.dtype, narrow(x.bfloat16()).dtype) == (torch.float32, torch.bfloat16)


def gradients(model, call, x):
    model.zero_grad()
    (call(x).square().sum() + model.penalty()).backward()
    return model.shared.grad.clone(), model.residual.grad.clone()


def test_it_compiles_whole(base, prior):
    model, x = moved(Adapted(base, prior)), torch.randn(5, 12)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(gradients(model, compiled, x), gradients(model, model, x))


class Checkpointed(nn.Sequential):
    reentrant = False

    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_inside_sees_the_adapted_weights(base, prior, reentrant):
    plain, x = moved(Adapted(base, prior)), torch.randn(5, 12, requires_grad=True)
    model = Adapted(Checkpointed(*base).eval(), prior)
    model.module.reentrant = reentrant
    model.load_state_dict(plain.state_dict())
    torch.testing.assert_close(gradients(model, model, x), gradients(plain, plain, x))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.lstm = nn.Embedding(9, 4, sparse=True), nn.LSTM(4, 6)
        self.head, self.gain = nn.Linear(6, 2), nn.Parameter(torch.tensor(1.0))

    def forward(self, tokens):
        return self.gain * self.head(self.lstm(self.table(tokens).transpose(0, 1))[0][-1])


def test_layers_that_derive_or_cache_their_weights():
    base, tokens = Recurrent(), torch.randint(9, (5, 3))
    past = [copy.deepcopy(module.state_dict()) for module in finetunes(base)]
    prune.l1_unstructured(base.head, "weight", 0.5)
    for state in past:
        state["head.weight_orig"] = state.pop("head.weight")
    model = moved(Adapted(base, tb.nn.tune(base, past).prior))
    assert all(gradient.any() for gradient in gradients(model, model, tokens))
    merged = model.merged()
    torch.testing.assert_close(merged.head.weight, merged.head.weight_orig * base.head.weight_mask)
    torch.testing.assert_close(merged(tokens), model(tokens))
    assert merged.table.sparse


def test_a_new_head_is_trained_as_usual(base, prior):
    base[3] = nn.Linear(20, 7)
    with pytest.warns(UserWarning, match="'3.bias', '3.weight'"):
        model = Adapted(base, prior)
    model(torch.randn(5, 12)).sum().backward()
    assert model.module[3].bias.grad.tolist() == [5] * 7


def test_what_is_not_the_base_is_refused(base, prior):
    for module, given, scale, message in [
        (network(), prior, 1, "does not hold the weights of the base"),
        (finetunes(base, 1, 1e-5, 0)[0], prior, 1, "does not hold the weights of the base"),
        (nn.Sequential(nn.Linear(2, 2)), prior, 1, "for another network"),
        (base, tb.Gaussian(1.0), 1, "prior must be"),
        (base.state_dict(), prior, 1, "module must be"),
        (base, prior, -1, "scale must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            Adapted(module, given, scale)


class Branching(nn.Linear):
    """A branch on a drawn value makes the certificate loop over its draws."""

    loops = False

    def forward(self, x):
        scores = super().forward(x)
        return -scores if self.loops and scores.sum() > 1e9 else scores


@pytest.mark.parametrize(("loops", "rank"), [(False, 2), (True, 2), (False, 0)])
def test_a_certificate_draws_the_coordinates(loops, rank):
    base = Branching(10, 1, bias=False)
    prior = tb.nn.tune(base, finetunes(base, 20, noise=0.1, shared=0.3), rank=rank).prior
    base.loops = loops
    model = Stochastic(Adapted(base, prior), tb.Gaussian(1.0))
    # All the examples are one, so only the draws can make some of them right and others wrong.
    x, mean = torch.randn(1, 10), (base.weight + prior.mean["weight"]).detach()
    x -= (x @ mean.T) * mean / mean.square().sum()
    certificate = certify_risk(model, (x, torch.ones(1)), passes=400)
    assert certificate.kl == pytest.approx(0, abs=1e-6)
    assert certificate.empirical == pytest.approx(0.5, abs=0.1)
    model(x).sum().backward()
    assert model.module.residual.grad.all()


def test_a_certificate_pays_for_training_that_came_before_the_wrapping(base):
    model = moved(Adapted(base, tb.nn.tune(base, finetunes(base), key=["0", "1"]).prior))
    model.module[3].bias.data += 2  # which the prior does not cover
    with pytest.warns(UserWarning, match="has moved since"):
        wrapped = Stochastic(copy.deepcopy(model), tb.Gaussian(1.0))
    assert wrapped.kl().item() == pytest.approx(model.penalty().item() + 3 * 2**2 / 2)
    assert Stochastic(model.merged(), tb.Gaussian(1.0)).kl().item() == pytest.approx(0, abs=1e-4)
    x = torch.randn(9, 12)
    model.train()(x)  # Batch norm learns from these rows.
    with pytest.warns(UserWarning, match="has moved since"):
        wrapped = Stochastic(model, tb.Gaussian(1.0))
    with pytest.raises(ValueError, match="running_mean has changed"):
        certify_risk(wrapped, (x, torch.zeros(9)))
