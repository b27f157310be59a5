"""Nothing learns from the certified rows without paying, and nothing harmless is refused."""

import collections
import copy
import dataclasses
import http
import io
import math
import threading
import types
import warnings
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.optim import swa_utils

import torchbounds as tb
from tests.nn.training import CENTERS, Calls, X, Y, exact_kl, train, weights_of
from torchbounds.nn import Stochastic, certify_risk


def classifier():
    return nn.Sequential(nn.Linear(200, 8), nn.Tanh(), nn.Linear(8, 2))


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def resumed(model):
    fresh = Stochastic(classifier(), tb.Gaussian(0.1))
    fresh.load_state_dict(model.state_dict(), assign=True)
    return fresh.module


AGAIN = {
    "itself": lambda model: model.module,
    "the wrapper": lambda model: model,
    "a copy": lambda model: copy.deepcopy(model.module),
    "a saved network": lambda model: reloaded(model.module),
    "a saved wrapper": lambda model: reloaded(model).module,
    "a resumed wrapper": resumed,
    "its layers": lambda model: nn.Sequential(*model.module),
    "in float64": lambda model: model.module.double(),
}


@pytest.mark.parametrize("name", AGAIN)
def test_wrapping_again_keeps_the_first_origin(name):
    start = weights_of(network := classifier())
    again = AGAIN[name](train(Stochastic(network, tb.Gaussian(0.1))))
    with pytest.warns(UserWarning, match="recenter=True"):
        model = Stochastic(again, tb.Gaussian(0.01))
    found = certify_risk(model, (X, Y), passes=5)
    assert found.kl == pytest.approx(exact_kl(model, start, 0.01), rel=1e-5)
    assert found.empirical < 0.1 < 0.5 < found.risk


def test_a_network_that_was_put_back_or_recentred_starts_afresh():
    start, tunable = weights_of(network := classifier()), tb.Tunable(tb.Gaussian(0.1))
    train(Stochastic(network, tunable))
    with warnings.catch_warnings(action="error"):
        network.load_state_dict(start)
        train(Stochastic(network, tb.Gaussian(0.1)))
        model = Stochastic(network, tunable, recenter=True)
    assert certify_risk(model, (X, Y), passes=1).kl == pytest.approx(math.log(2), abs=1e-6)


def test_a_tunable_that_is_used_again_still_pays_for_its_move():
    tunable = tb.Tunable(tb.Gaussian(1.0))
    Stochastic(classifier(), tunable)
    tunable.raw_scale.data.fill_(-3000 / 1024)
    found = certify_risk(Stochastic(classifier(), tunable), (X, Y), passes=1)
    assert found.kl == pytest.approx(math.log(6001 * 6003 / 1.5))


def test_learned_widths_cannot_hide_in_another_network():
    network = nn.Sequential(Stochastic(classifier(), tb.Gaussian(0.1)))
    with pytest.raises(ValueError, match="holds a Stochastic"):
        Stochastic(network, tb.Gaussian(0.1))
    model = Stochastic(network, tb.Gaussian(0.1), recenter=True)
    assert certify_risk(model, (X, Y), passes=1).kl < 1e-6


def test_a_trained_layer_cannot_be_frozen_under_a_new_head():
    body = train(Stochastic(classifier(), tb.Gaussian(0.1))).module[:2].requires_grad_(False)
    model = Stochastic(nn.Sequential(body, nn.Linear(8, 2)), tb.Gaussian(0.1))
    with pytest.raises(ValueError, match=r"0\.0\.weight has changed"):
        certify_risk(model, (X, Y))


def test_a_frozen_layer_may_be_drawn_later_only_if_it_has_not_changed():
    (network := classifier())[0].requires_grad_(False)
    for is_frozen in True, False, True:
        network[0].requires_grad_(not is_frozen)
        assert certify_risk(Stochastic(network, tb.Gaussian(0.1)), (X, Y), passes=1).kl < 1e-6
    network[0].bias.add_(1)
    with pytest.raises(ValueError, match=r"0\.bias has changed"):
        Stochastic(network.requires_grad_(), tb.Gaussian(0.1))


CHANGES = {
    "0.bias": lambda model: model.module[0].bias.add_(1e-6),
    "the prior's 0.raw_loc": lambda model: model.tunables[0].raw_loc.add_(1e-3),
    "new": lambda model: model.module.register_buffer("new", torch.ones(1)),
    "1": lambda model: model.module.__setitem__(1, nn.ReLU()),
    "2.0.bias": lambda model: model.module.__setitem__(2, nn.Sequential(nn.Linear(8, 2))),
    "3": lambda model: model.module.append(nn.Tanh()),
}


@pytest.mark.parametrize("name", CHANGES)
def test_whatever_no_kl_pays_for_must_stay_as_it_was_in_every_wrapping(name):
    (network := classifier())[0].requires_grad_(False)
    model = Stochastic(network, tunable := tb.Tunable(tb.Gaussian(1.0, 0.0), freeze="loc"))
    CHANGES[name](model)
    with pytest.raises(ValueError, match=f"^{name} has changed"):
        certify_risk(model, (X, Y), passes=1)
    with pytest.raises(ValueError, match="has changed"):
        certify_risk(Stochastic(network, tunable), (X, Y), passes=1)
    assert certify_risk(Stochastic(network, tunable, recenter=True), (X, Y), passes=1).kl < 1


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


Pair = collections.namedtuple("Pair", "value other")
ZEROS, GLOBAL_CENTERS = torch.zeros(2, 200), None


def hidden_layer(centers):
    layer = nn.Linear(200, 2, bias=False).requires_grad_(False)
    layer.weight.copy_(centers)
    return [layer]


# How the centres are kept, and how they are read.
KEPT = {
    "a tensor": (torch.clone, lambda kept: kept),
    "an array": (lambda c: c.numpy().copy(), torch.from_numpy),
    "floats": (torch.Tensor.tolist, torch.tensor),
    "a frame": (lambda c: pd.DataFrame(c.numpy()), lambda kept: torch.tensor(kept.to_numpy())),
    "a nest": (lambda c: {"a": [(c.clone(),)]}, lambda kept: kept["a"][0][0]),
    "a named tuple": (lambda c: Pair(c.clone(), 1), lambda kept: kept.value),
    "an object": (lambda c: types.SimpleNamespace(value=c.clone()), lambda kept: kept.value),
    "slots": (lambda c: Slotted(c.clone()), lambda kept: kept.value),
    "a layer in a list": (hidden_layer, lambda kept: kept[0].weight),
    "a closure": (lambda c: (lambda own: lambda: own)(c.clone()), lambda kept: kept()),
}


def prototypes(read, **attributes):
    def call(self, x):
        return self.gain * x @ read(self).T

    module = Calls(call, gain=nn.Parameter(torch.ones(1)), **attributes)
    return Stochastic(module, tb.Gaussian(0.01))


@pytest.mark.parametrize("name", KEPT)
def test_a_plain_attribute_cannot_learn(name):
    keep, read = KEPT[name]
    model = prototypes(lambda self: read(self.kept), kept=keep(ZEROS), lock=threading.Lock())
    assert certify_risk(model, (X, Y), passes=1).empirical == 1
    model.module.kept = learned = keep(CENTERS)
    with pytest.raises(ValueError, match=r"^kept\S* has changed"):
        certify_risk(model, (X, Y), passes=1)
    assert model.module.kept is learned
    assert torch.equal(read(learned), CENTERS)


@pytest.mark.parametrize("name", [name for name in KEPT if name not in ("floats", "a frame")])
def test_nor_in_place_nor_through_a_copy_or_another_wrapping(name):
    keep, read = KEPT[name]
    model = prototypes(lambda self: read(self.kept), kept=keep(ZEROS))
    read(model.module.kept).data.copy_(CENTERS)
    for each in model, copy.deepcopy(model), Stochastic(model.module, tb.Gaussian(0.01)):
        with pytest.raises(ValueError, match=r"^kept\S* has changed"):
            certify_risk(each, (X, Y), passes=1)


def test_nor_can_a_global_or_an_attribute_of_the_class(monkeypatch):
    model = prototypes(lambda self: ZEROS if GLOBAL_CENTERS is None else GLOBAL_CENTERS)
    other = prototypes(lambda self: getattr(self, "centers", ZEROS))
    monkeypatch.setitem(globals(), "GLOBAL_CENTERS", CENTERS)
    with pytest.raises(ValueError, match="GLOBAL_CENTERS has changed"):
        certify_risk(model, (X, Y), passes=1)
    assert GLOBAL_CENTERS is CENTERS
    monkeypatch.setattr(Calls, "centers", CENTERS, raising=False)
    with pytest.raises(ValueError, match="centers has changed"):
        certify_risk(other, (X, Y), passes=1)


def test_nor_can_a_hook_a_function_an_alias_or_a_change_to_one_row():
    def refused(change, name):
        shared = [ZEROS]
        model = prototypes(lambda self: self.f(self.b[0]), a=shared, b=shared, f=lambda c: c)
        change(model.module)
        with pytest.raises(ValueError, match=f"^{name}.* has changed"):
            certify_risk(model, (X, Y), passes=1)

    refused(
        lambda m: m.register_forward_hook(lambda _, x, out: out + (x[0] == X[77]).all(1, True)),
        "_forward_hooks",
    )
    refused(lambda m: setattr(m, "f", lambda c: c + 1), "f")
    refused(lambda m: setattr(m, "b", [CENTERS]), "b")
    hook = (network := classifier()).register_forward_hook(lambda _, x, output: -output)
    model = Stochastic(network, tb.Gaussian(0.1))
    hook.remove()
    with pytest.raises(ValueError, match=r"_forward_hooks.* has changed"):
        certify_risk(model, (X, Y), passes=1)


def test_a_view_of_a_mean_cannot_stand_in_for_its_draw():
    layer = nn.Linear(200, 2)
    module = Calls(
        lambda self, x: self.layer(x) + x @ self.view, layer=layer, view=layer.weight.data.T
    )
    with pytest.raises(ValueError, match="view has changed"):
        certify_risk(train(Stochastic(module, tb.Gaussian(0.1))), (X, Y), passes=1)


def test_caches_counters_and_logs_may_change():
    outputs, count = {}, [0]

    def call(self, x):
        if self.scales is None:
            self.scales = (torch.linspace(1, 2, 200),)
        self.calls, self.rows, count[0] = self.calls + 1, self.rows.add_(len(x)), count[0] + 1
        self.latest = self.layer(x * self.scales[0])
        self.history.append(self.latest.detach())
        return outputs["layer"]

    module = Calls(
        call, layer=nn.Linear(200, 2), scales=None, calls=0, rows=torch.zeros(()), history=[]
    )
    module.layer.register_forward_hook(lambda _, x, output: outputs.update(layer=output))
    model = train(Stochastic(module, tb.Gaussian(0.1), width=1e-9), steps=2)
    module.layer.register_forward_pre_hook(lambda *_: None)
    latest = module.latest
    wrong = nn.functional.linear(X * module.scales[0], *module.layer.parameters()).argmax(1) != Y
    assert certify_risk(model, (X, Y), passes=2).empirical == wrong.sum().item() / 100
    assert (module.calls, module.rows, len(module.history)) == (2, 200, 2)
    assert module.latest is outputs["layer"] is latest
    assert count[0] > 2  # Outside the module, only what could be a weight is put back.


def test_settings_and_hooks_that_affect_no_score_may_change():
    module = classifier()
    module.device, module.level = torch.device("meta"), http.HTTPMethod.GET
    hook = module.register_forward_hook(lambda *_: None)
    model = copy.deepcopy(first := Stochastic(module, tb.Gaussian(0.1)))
    hook.remove(), model.module._forward_hooks.clear()
    for each in first, model:
        each.module.device, each.module.level = "cpu", http.HTTPMethod.PUT
        assert certify_risk(each, (X, Y), passes=1).examples == 100
        assert not each.module._forward_hooks


def test_a_module_that_learns_while_it_is_certified_is_refused():
    def remembering(self, x):
        self.total = self.total + x
        return self.layer(self.total)

    def counting(self, x):
        self.total.add_(1)
        return self.layer(x)

    module = Calls(remembering, layer=nn.Linear(200, 2), total=0)
    with pytest.raises(ValueError, match="from one call to the next"):
        certify_risk(Stochastic(module, tb.Gaussian(0.1)), (X, Y), passes=1)
    module = Calls(counting, layer=nn.Linear(200, 2), total=nn.Buffer(torch.zeros(())))
    with pytest.raises(ValueError, match="changes total even in evaluation"):
        certify_risk(Stochastic(module, tb.Gaussian(0.1)), (X, Y), passes=1)
    assert module.total == 0


def partly_frozen():
    network = nn.Sequential(
        nn.Linear(200, 8).requires_grad_(False), nn.BatchNorm1d(8), nn.Linear(8, 2)
    )
    for _ in range(7):
        network(X[:10] + 1)
    return network


@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize(
    "how",
    [
        {},
        {"avg_fn": swa_utils.get_ema_avg_fn(0.9)},
        {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.7)},
    ],
    ids=["mean", "moving", "moving at once"],
)
def test_an_average_of_models(how, use_buffers):
    start = weights_of(network := partly_frozen())
    model = Stochastic(network, tb.Gaussian(0.1))
    average = swa_utils.AveragedModel(model, use_buffers=use_buffers, **how)
    train(model, steps=8, after_step=lambda: average.update_parameters(model))
    before = weights_of(average)
    found = certify_risk(average, (X, Y), passes=1)
    assert found.kl == pytest.approx(exact_kl(average.module, start, 0.1), rel=1e-4)
    torch.testing.assert_close(average.state_dict(), before, rtol=0, atol=0)
    network[0].bias.mul_(1 + 1e-5)
    average.update_parameters(model)
    average.module.module[0].bias.mul_(1 + 1e-5)
    with pytest.raises(ValueError, match=r"0\.bias has changed"):
        certify_risk(average, (X, Y), passes=1)


def test_an_average_of_state_dicts():
    start = weights_of(network := partly_frozen())
    model = Stochastic(network, tb.Gaussian(0.1))
    first, second = (weights_of(train(model, steps=2)) for _ in range(2))
    model.load_state_dict({name: (first[name] + second[name]) / 2 for name in first})
    found = certify_risk(model, (X, Y), passes=1)
    assert found.kl == pytest.approx(exact_kl(model, start, 0.1), rel=1e-4)


def test_a_network_that_was_wrapped_is_saved_without_this_package():
    Stochastic(network := classifier(), tb.Tunable(tb.Gaussian(0.1)))
    torch.save(network, file := io.BytesIO(), _use_new_zipfile_serialization=False)
    assert b"torchbounds." not in file.getvalue()


def test_a_state_dict_of_format_1_loads_whole():
    stored = load_file(Path(__file__).with_name("stochastic_format_1.safetensors"))
    frozen = nn.Linear(6, 4).requires_grad_(False)
    layers = nn.Embedding(7, 3), nn.Flatten(), frozen, nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2)
    priors = {"": tb.Tunable(tb.Gaussian(0.3, 0.0), freeze="loc"), "0": tb.Gaussian(0.2)}
    model = Stochastic(nn.Sequential(*layers), priors)
    model.load_state_dict(stored)
    for name, value in model.state_dict().items():
        assert name.endswith("fingerprints") or torch.equal(value, stored[name])
    x = torch.cartesian_prod(torch.arange(1, 7), torch.arange(1, 7))
    # As the release that wrote it computed.
    assert certify_risk(model, (x, x[:, 0] > 3), passes=1).kl == pytest.approx(55.378197385640476)
    model.load_state_dict(stored | {"module.2.bias": stored["module.2.bias"] + 1e-3})
    with pytest.raises(ValueError, match=r"^2\.bias has changed"):
        certify_risk(model, (x, x[:, 0] > 3), passes=1)
