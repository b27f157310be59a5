"""Train a small network on scikit-learn's handwritten digits, and certify its error.

The prior is centred on a network trained on one part of the data. The certificate is computed on
another part, which that network must never have seen. A third part checks it.
"""

import copy
import json
from collections.abc import Callable

import torch
from scipy import stats
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import torchbounds as tb


def minimize(loss: Callable[[], Tensor], model: nn.Module, rate: float, steps: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=rate)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()


def smooth_certificate(model: tb.nn.Stochastic, x: Tensor, y: Tensor) -> Tensor:
    """The 0–1 error has no gradient, so the probability given to wrong classes stands for it."""
    error = 1 - model(x).softmax(1).gather(1, y[:, None]).mean()
    return tb.risk_bound(error, model.kl(), len(y))


def trained(network: nn.Module, prior: tb.Prior, x: Tensor, y: Tensor) -> tb.nn.Stochastic:
    """A posterior about a copy of the network, which minimises the certificate."""
    model = tb.nn.Stochastic(copy.deepcopy(network), prior)
    minimize(lambda: smooth_certificate(model, x, y), model, 0.003, 150)
    return model


def clopper_pearson(network: nn.Module, x: Tensor, y: Tensor, delta: float = 0.05) -> float:
    """The exact bound for a plain network, from rows that it has never seen."""
    wrong = int((network(x).argmax(1) != y).sum())
    return float(stats.beta.ppf(1 - delta, wrong + 1, len(y) - wrong))


def main() -> None:
    torch.manual_seed(0)
    pixels, y = map(torch.from_numpy, load_digits(return_X_y=True))
    x = pixels.float() / 16  # the format's largest value, and nothing learned from the rows
    held_apart, certified, test = torch.randperm(len(y)).split([600, 900, len(y) - 1500])

    network = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 10))
    minimize(lambda: cross_entropy(network(x[held_apart]), y[held_apart]), network, 0.02, 300)

    held_out_bound = clopper_pearson(network.eval(), x[certified], y[certified])

    # From here on the certified rows may be used: the bound holds for every posterior at once.
    rows = x[certified], y[certified]
    before = tb.nn.certify_risk(tb.nn.Stochastic(network, tb.Gaussian(0.1)), rows)
    model = trained(network, tb.Gaussian(0.1), *rows)
    found = tb.nn.certify_risk(model, rows)
    results = {
        "clopper_pearson": held_out_bound,
        "certificate_before": before.risk,
        "certificate": found.risk,
        "empirical_error": found.empirical,
        "kl": found.kl,
        "test_error": tb.nn.certify_risk(model, (x[test], y[test]), passes=100).empirical,
    }
    for prior in tb.Laplace(0.1), tb.Horseshoe(0.1):
        results[prior.family] = tb.nn.certify_risk(trained(network, prior, *rows), rows).risk
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
