"""A small network, and fine-tunes of it whose moves share a known mean and two directions."""

import copy

import pytest
import torch
from torch import nn


def network(classes=3):
    layers = nn.Linear(12, 20), nn.BatchNorm1d(20), nn.Tanh(), nn.Linear(20, classes)
    return nn.Sequential(*layers).eval()


def finetunes(base, count=8, noise=0.01, shared=0.02, frozen=()):
    names = [name for name, _ in base.named_parameters() if name not in frozen]
    common = {name: shared * torch.randn(3, *base.get_parameter(name).shape) for name in names}
    tuned = [copy.deepcopy(base) for _ in range(count)]
    for module in tuned:
        z = torch.cat([torch.ones(1), torch.randn(2)])
        for name in names:
            weight = module.get_parameter(name).data
            weight += torch.tensordot(z, common[name], 1) + noise * torch.randn_like(weight)
    return tuned


def states(modules):
    return [copy.deepcopy(module.state_dict()) for module in modules]


def assert_same_prior(one, other, tolerance=1e-6):
    assert list(one.scales.values()) == pytest.approx(
        list(other.scales.values()), rel=100 * tolerance
    )
    torch.testing.assert_close(one.vectors, other.vectors, atol=tolerance, rtol=0)
