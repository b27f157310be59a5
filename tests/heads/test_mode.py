import numpy as np
import pytest
import torch
from scipy import optimize, special

from torchbounds.fitting.heads.mode import Labels, find_mode, laplace_covariances

NUMBERS = torch.tensor([[0, 1, 2, 0, 1, 2, 2], [1, 0, 0, 1, -1, -1, -1]])
LABELS = Labels(NUMBERS, torch.tensor([3, 2]), 3)


def inputs_of(features, scale):
    return scale * torch.randn(2, 7, features, dtype=torch.float64)


@pytest.mark.parametrize(("features", "scale"), [(2, 0.1), (2, 30.0), (7, 1.0), (7, 100.0)])
def test_the_mode_of_ragged_tasks_against_scipy(features, scale):
    inputs = inputs_of(features, scale)
    found = find_mode(inputs, LABELS)
    for x, y, classes, mode in zip(inputs.numpy(), NUMBERS.numpy(), (3, 2), found, strict=True):
        x, y = x[y >= 0], y[y >= 0]

        def gradient(w, x=x, y=y, classes=classes):
            w = w.reshape(classes, -1)
            return (w + (special.softmax(x @ w.T, 1) - np.eye(classes)[y]).T @ x).ravel()

        root = optimize.root(gradient, np.zeros(classes * features), method="lm", tol=1e-14).x
        np.testing.assert_allclose(mode[:classes].flatten(), root, atol=1e-6 * abs(root).max())
        assert not mode[classes:].any()


def test_two_opposite_rows_at_the_widest_scale():
    """Their margin z solves z (1 + eᶻ) = 4 scale²."""
    inputs = torch.tensor([[[1e6], [-1e6]]], dtype=torch.float64)
    mode = find_mode(inputs, Labels(torch.tensor([[0, 1]]), torch.tensor([2]), 2))
    margin = optimize.brentq(lambda z: np.log(z) + np.logaddexp(0, z) - np.log(4e12), 1, 99)
    assert float(mode[0, 0] - mode[0, 1]) * 1e6 == pytest.approx(margin, rel=1e-6)


def test_the_implicit_gradient_against_differences():
    inputs, pull = inputs_of(4, 2.0).requires_grad_(), torch.randn(2, 3, 4, dtype=torch.float64)
    (gradient,) = torch.autograd.grad((find_mode(inputs, LABELS) * pull).sum(), inputs)
    direction = 1e-3 * torch.randn_like(inputs)
    up, down = (find_mode(inputs.detach() + sign * direction, LABELS) for sign in (1, -1))
    expected = float(((up - down) * pull).sum() / 2)
    assert float((gradient * direction).sum()) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("features", [2, 7])
def test_laplaces_covariance_against_the_whole_hessian(features):
    inputs, new = inputs_of(features, 3.0), inputs_of(features, 1.0)
    mode = find_mode(inputs, LABELS)
    found = laplace_covariances(inputs, LABELS.chances(mode @ inputs.mT))(new, new.square().sum(-1))

    def objective(w):
        loss = torch.nn.functional.cross_entropy(inputs[0] @ w.T, NUMBERS[0], reduction="sum")
        return loss + w.square().sum() / 2

    hessian = torch.autograd.functional.hessian(objective, mode[0]).view(3 * features, -1)
    inverse = hessian.inverse().view(3, features, 3, features)
    torch.testing.assert_close(found[0], torch.einsum("qi,kilj,qj->qkl", new[0], inverse, new[0]))
