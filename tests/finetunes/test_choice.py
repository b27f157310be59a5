"""The prior that is chosen, against dense linear algebra on the moves themselves."""

import numpy as np
import pytest
import torch
from scipy import optimize

import torchbounds as tb
from tests.finetunes.networks import assert_same_prior, finetunes, network, states

SIZES = [60, 25]


def from_moves(moves, **options):
    base = {"a": torch.zeros(SIZES[0]).double(), "b": torch.zeros(SIZES[1]).double()}
    past = [dict(zip(base, torch.tensor(move).split(SIZES), strict=True)) for move in moves]
    return tb.nn.tune(base, past, **options)


def shared_moves(count):
    rng = np.random.default_rng(0)
    common = rng.normal(size=(3, sum(SIZES)))
    z = np.c_[np.ones(count), rng.normal(size=(count, 2))]
    return (z @ common + 0.3 * rng.normal(size=(count, sum(SIZES)))) * np.repeat([1, 0.01], SIZES)


class Dense:
    """The method of the manual, with a vector for every checkpoint and an N × N covariance."""

    def __init__(self, moves, rank):
        self.moves, self.rank = moves, rank
        squares = [np.mean(part**2) for part in np.split(moves, SIZES[:1], 1)]
        self.units = np.repeat(np.sqrt(squares), SIZES)
        others = (moves.sum(0) - moves) / (len(moves) - 1) / self.units
        self.first = np.clip((others * moves / self.units).sum() / (others**2).sum(), 0, 1)

    def directions(self, moves):
        about = (moves - self.first * moves.mean(0)) / self.units
        _, values, vectors = np.linalg.svd(about, full_matrices=False)
        return (values[:, None] * vectors * self.units)[: self.rank] / np.sqrt(len(moves) - 1)

    def left_out(self, scales, shrinkage):
        h, bounds, left = 1e12 / self.units.min() ** 2, [], 0
        for at, move in enumerate(self.moves):
            others = np.delete(self.moves, at, 0)
            f, error = self.directions(others), move - shrinkage * others.mean(0)
            covariance = f.T @ f + np.diag(np.repeat(scales, SIZES) ** 2)
            solved = np.linalg.solve(covariance, error)
            bounds += [error @ solved + np.linalg.slogdet(np.eye(len(move)) + h * covariance)[1]]
            left += np.sum((error - f.T @ f @ solved) ** 2)
        return np.mean(bounds) / 2, 1 - left / np.sum(self.moves**2)


@pytest.mark.parametrize(("count", "rank"), [(9, 2), (4, 3), (5, 0)])
def test_the_prior_is_the_dense_optimum(count, rank):
    moves = shared_moves(count)
    tuned, dense = from_moves(moves, rank=rank), Dense(moves, rank)
    scales = list(tuned.prior.scales.values())
    expected = dense.left_out(scales, tuned.shrinkage)
    assert (tuned.objective, tuned.explained) == pytest.approx(expected, rel=1e-7)
    best = optimize.minimize(
        lambda x: dense.left_out(np.exp(x[:2]), x[2])[0],
        [*np.log(scales) + 0.3, 0.5],
        bounds=[(None, None), (None, None), (0, 1)],
    )
    assert tuned.objective == pytest.approx(best.fun, abs=1e-4)
    assert tuned.converged
    assert tuned.objective < tuned.weight_decay
    assert tuned.objective <= tuned.initial
    mean, ours, theirs = *tuned.prior.vectors.double().split([1, rank]), dense.directions(moves)
    np.testing.assert_allclose(mean[0], tuned.shrinkage * moves.mean(0), rtol=1e-6)
    np.testing.assert_allclose(ours.T @ ours, theirs.T @ theirs, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("count", [30, 150])
def test_the_scales_are_those_of_the_tasks_own_moves(count):
    tuned = from_moves(shared_moves(count), rank=2)
    assert dict(tuned.prior.scales) == pytest.approx({"a": 0.3, "b": 0.003}, rel=0.1)
    assert tuned.explained > 0.9


@pytest.mark.parametrize("count", [2, 4, 30])
def test_tasks_that_share_nothing_give_weight_decay(count):
    for seed in range(10):
        noise = np.random.default_rng(seed).normal(size=(count, sum(SIZES)))
        moves = noise * np.repeat([1, 0.01], SIZES)
        with pytest.warns(UserWarning, match="plain weight decay"):
            tuned = from_moves(moves)
        assert (tuned.prior.rank, tuned.explained) == (0, 0)
        assert not tuned.prior.vectors.any()
        expected = np.sqrt(np.mean(moves[:, : SIZES[0]] ** 2))
        assert tuned.prior.scales["a"] == pytest.approx(expected, rel=1e-4)
        assert "plain weight decay" in str(tuned)


def test_a_small_spread_is_not_lost_beside_a_large_common_move():
    rng = np.random.default_rng(0)
    moves = rng.normal(size=sum(SIZES)) + 1e-3 * rng.normal(size=(20, sum(SIZES)))
    base = {"a": torch.zeros(sum(SIZES))}
    tuned = tb.nn.tune(base, [{"a": torch.tensor(move).float()} for move in moves], rank=0)
    assert tuned.prior.scales["a"] == pytest.approx(1e-3 * np.sqrt(20 / 19), rel=0.05)


def test_moves_that_are_exactly_of_low_rank_keep_a_scale():
    moves = np.linspace(1, 2, 30)[:, None] * np.random.default_rng(0).normal(size=sum(SIZES))
    tuned = from_moves(moves)
    assert (tuned.rows, tuned.converged) == (30, True)
    assert tuned.explained == pytest.approx(1)
    assert all(0 < scale < 1e-3 for scale in tuned.prior.scales.values())


def test_neither_the_budget_nor_the_device_changes_the_prior(device):
    base = network()
    past = states(finetunes(base))
    small = tb.nn.tune(base, past, memory=3000, device=device).prior
    assert_same_prior(small, tb.nn.tune(base, past).prior)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": -1}, "rank must be"),
        ({"rank": 2.5}, "rank must be"),
        ({"memory": 0}, "memory must be"),
        ({"max_steps": 0}, "max_steps must be"),
        ({"key": "fc.*"}, "has no tensor 'fc"),
        ({"key": 3}, "key must be"),
        ({"resume": True}, "needs the run folder"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        tb.nn.tune(base := network(), finetunes(base, 3), **options)


def test_limits_are_refused_before_any_reading():
    with pytest.raises(ValueError, match="the limit is 1,000"):
        tb.nn.tune(network(), [{}] * 1001)
    base = {f"{at}": torch.ones(1) for at in range(68)}
    with pytest.raises(ValueError, match="tensors × checkpoints²"):
        tb.nn.tune(base, [base] * 1000)
