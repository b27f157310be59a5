"""Rows with random labels, where any true error is 1/2, and ways to overfit them."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy

_generator = torch.Generator().manual_seed(0)
X = torch.randn(100, 200, generator=_generator)
Y = torch.randint(2, (100,), generator=_generator)
CENTERS = torch.stack([X[label == Y].mean(0) for label in (0, 1)])  # They classify nearly all of X.


def train(model, steps=40, x=X, y=Y, after_step=lambda: None):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(steps):
        optimizer.zero_grad()
        (cross_entropy(model(x), y) + model.kl() / 1000).backward()
        optimizer.step()
        after_step()
    return model


def exact_kl(model, start, scale):
    """From torch's own formula, for a Gaussian prior about the state dict `start`."""
    normal, total = torch.distributions.Normal, 0.0
    for name, width in model.widths().items():
        q = normal(model.module.get_parameter(name).double(), width.double())
        total += torch.distributions.kl_divergence(q, normal(start[name], scale)).sum().item()
    return total


def weights_of(module):
    return {name: value.clone() for name, value in module.state_dict().items()}


class Calls(nn.Module):
    """A module with the given attributes, whose `forward` is `call(self, …)`."""

    def __init__(self, call, **attributes):
        super().__init__()
        self.call = call
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.call(self, *args, **kwargs)
