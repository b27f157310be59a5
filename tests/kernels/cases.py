"""Bounds that between them reach every route and instruction, forward and backward."""

from unittest import mock

import torch
from torch.testing import assert_close

import torchbounds as tb
from torchbounds.kernels import dispatch, tables

BALL = tb.Design.ball(200, tb.Logistic())
STANDARDIZED = tb.Design.standardized(30, tb.Linear())
GROUPS = [[0, 0, 1, 0, 1], [0, 1, 0, 0, 0]]
FLAT, TREE = (37, 19), (6, 5, 19)


def wide(*values):
    return torch.tensor(values, dtype=torch.float64).squeeze()


def features(low, high):
    return torch.linspace(low, high, 19, dtype=torch.float64)


def hierarchy(groups):
    return lambda scales, loc=None: tb.HierarchicalGaussian(scales, groups, loc)


SCALES, LOC, ONE = features(0.5, 2), features(-0.3, 0.4), wide(1.3)
MIXED, TIGHT = [wide(0.5, 0.3, 0.2), wide(0.1, 0.5, 2.0)], {"method": "tight"}
ROW_BALL = tb.Design.ball(torch.arange(37.0)[:, None], tb.Linear())

# name: (family, hyperparameters, θ's shape, design, options)
CASES = {
    "gaussian": (tb.Gaussian, [ONE], FLAT, BALL, {}),
    "gaussian per feature": (tb.Gaussian, [SCALES, LOC], FLAT, STANDARDIZED, {}),
    "gaussian wide": (tb.Gaussian, [ONE, wide(0.2)], (3, 2100), BALL, {}),
    "gaussian narrow": (tb.Gaussian, [ONE], (70, 1), BALL, {}),
    "closed laplace": (tb.Laplace, [SCALES, LOC], FLAT, BALL, {"method": "closed"}),
    "laplace": (tb.Laplace, [ONE], FLAT, BALL, {}),
    "laplace wide": (tb.Laplace, [ONE], (3, 2100), BALL, {}),
    "laplace per feature": (tb.Laplace, [SCALES, LOC], FLAT, ROW_BALL, {}),
    "laplace given phi": (tb.Laplace, [ONE, LOC], FLAT, BALL, {"phi": 0.4}),
    "laplace table": (tb.Laplace, [ONE, LOC], FLAT, STANDARDIZED, {}),
    "laplace table per feature": (tb.Laplace, [SCALES[:2]], (9, 2), STANDARDIZED, {}),
    "laplace for each weight": (tb.Laplace, [ONE], FLAT, STANDARDIZED, {}),
    "laplace long": (tb.Laplace, [ONE], (2, 70_000), BALL, {}),
    "laplace short": (tb.Laplace, [ONE], (150, 11), BALL, {}),
    "laplace whole": (tb.Laplace, [ONE], (21, 256), BALL, {}),
    "gaussian long": (tb.Gaussian, [ONE, wide(0.2)], (3, 70_001), BALL, {}),
    "tight laplace table": (tb.Laplace, [ONE], FLAT, STANDARDIZED, TIGHT),
    "horseshoe": (tb.Horseshoe, [ONE], (4, 5), STANDARDIZED, {}),
    "scale mixture table": (tb.ScaleMixture, MIXED, FLAT, STANDARDIZED, {}),
    "scale mixture under the ball": (tb.ScaleMixture, MIXED, (9, 5), BALL, {}),
    "student-t table": (tb.StudentT, [wide(3.0), ONE], (2**13, 2), BALL, {}),
    "student-t per feature": (tb.StudentT, [wide(3.0), SCALES], FLAT, BALL, {}),
    "tight student-t": (tb.StudentT, [wide(3.0), ONE], FLAT, STANDARDIZED, TIGHT),
    "multivariate": (tb.MultivariateGaussian, [SCALES.diag(), LOC], FLAT, BALL, {}),
    "closed student-t": (tb.StudentT, [wide(3.0), ONE], FLAT, BALL, {"method": "closed"}),
    "student-t": (tb.StudentT, [wide(3.0), ONE, LOC], FLAT, BALL, {}),
    "spike": (tb.SpikeAndSlab, [wide(0.7), ONE], FLAT, BALL, {}),
    "spike per feature": (tb.SpikeAndSlab, [features(0.1, 0.9), SCALES], FLAT, BALL, {}),
    "one level": (hierarchy([]), [wide(1.0, 0.4), LOC], TREE, BALL, {}),
    "one level wide": (hierarchy([]), [wide(1.0, 0.4)], (2, 3, 1100), BALL, {}),
    "tree per feature": (hierarchy(GROUPS[:1]), [SCALES.expand(3, 19)], TREE, BALL, {}),
    "many tasks": (hierarchy([]), [wide(1.0, 0.4), LOC], (3, 17, 19), BALL, {}),
    "large tree": (
        hierarchy([[k % 3 for k in range(17)]]),
        [wide(1.0, 0.6, 0.3)],
        (3, 17, 19),
        BALL,
        {},
    ),
    "tree": (hierarchy(GROUPS), [wide(1.0, 0.6, 0.8, 0.3), LOC], TREE, STANDARDIZED, {}),
}
# Its table is held to single precision whatever θ's, so it has tolerances of its own.
CAPPED = (tb.Laplace, [SCALES[:2], LOC[:2]], (9, 2), BALL, TIGHT)


def weights(shape, dtype=torch.float64):
    generator = torch.Generator().manual_seed(1)
    theta = 2 * torch.randn(shape, generator=generator, dtype=torch.float64)
    theta = theta * (torch.rand(shape, generator=generator) < 0.7)
    theta[0] = 0
    return theta.to(dtype)


def is_tabulated(name):
    return "table" in name or name == "capped"


def results(name, theta):
    """The bound's three parts, then the gradients of a mixture of them in θ and the prior."""
    family, values, _, design, options = CAPPED if name == "capped" else CASES[name]
    inputs = [x.detach().to(theta.device).requires_grad_() for x in (theta, *values)]
    with mock.patch.object(tables, "FEWEST_USES", 1e-9 if is_tabulated(name) else 1.0):
        bound = tb.regret_bound(family(*inputs[1:]), inputs[0], design, **options)
    parts = [part for part in (bound.value, bound.kl, bound.phi) if part is not None]
    rows = torch.linspace(0.5, 1.5, len(theta), device=theta.device)
    total = sum((part.movedim(0, -1) * rows).sum() / k for k, part in enumerate(parts, 1))
    return [part.detach() for part in parts], torch.autograd.grad(total, inputs)


def reference(name, theta):
    with dispatch.using("reference"):
        return results(name, theta.double().cpu())


def assert_all_close(found, expected, tolerance):
    for one, other in zip(found, expected, strict=True):
        scale = max(1.0, other.abs().median().item())
        assert_close(one.double().cpu(), other, rtol=tolerance, atol=tolerance * scale)
