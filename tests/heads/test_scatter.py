import math

import numpy as np
import pytest
import torch

import torchbounds as tb
from tests.heads.samples import PAST, Encoder, tasks_of
from torchbounds.fitting.heads import scatter
from torchbounds.fitting.heads.episodes import Episodes, Pool


def pool_of(episodes):
    return Pool.of(Episodes.of(tasks_of(episodes)))


def candidates(x, owner, kept, center, typical):
    """A and A B A at each shrinkage, by the textbook's route, from the kept rows."""
    x, owner = x[kept] - center, owner[kept]
    means = np.array([x[owner == label].mean(0) for label in owner])
    within, between = (x - means).T @ (x - means), means.T @ means / len(x)
    identity = np.eye(x.shape[1])
    inverses = [
        identity if at == math.inf else np.linalg.inv(within + 10**at * typical * identity)
        for at in scatter.LOG_SHRINKAGES
    ]
    return np.array([inverses, [a @ between @ a for a in inverses]])


def in_units(pool):
    found = scatter.Scatter(pool, torch.device("cpu"))
    x = pool.x / float(found.unit)
    means = np.array([x[pool.owner == label].mean(0) for label in pool.owner])
    return found, x, ((x - means) ** 2).sum() / x.shape[1]


def test_recurring_rows_reveal_the_classes():
    encoder = Encoder(pool=10)
    pool = pool_of(encoder.episodes(range(12), 30))
    truth = {row.tobytes(): label for label, rows in enumerate(encoder.pools) for row in rows}
    pairs = {(truth[row.tobytes()], owner) for row, owner in zip(pool.x, pool.owner, strict=True)}
    assert (len(pool.x), len(pairs), len(pool.members)) == (120, 12, 12)


def test_classes_that_an_episode_parts_are_not_merged():
    """Four rows, sorted first by one attribute and then by another."""
    x = np.tile([[0.0, 0], [0, 1], [1, 0], [1, 1]], (2, 1))
    tasks = tb.Tasks.from_arrays(x, [0, 0, 1, 1, 0, 1, 0, 1], [0] * 4 + [1] * 4)
    assert Pool.of(Episodes.of(tasks)).owner.tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("features", [6, 130])
@pytest.mark.parametrize("room", [0, 192])
def test_an_episodes_kernels_are_those_of_a_fit_without_it(monkeypatch, features, room):
    monkeypatch.setattr(scatter, "_TWIN", math.inf)
    monkeypatch.setattr(scatter, "_MOST_LEFT_OUT", room)
    pool = pool_of(Encoder(features, pool=7).episodes(range(12), 30, rows=5, ways=3))
    (found, x, typical), rows = in_units(pool), pool.place[:15]
    kernels, diagonals = (x[:, :, 0].numpy() for x in found.kernels(np.append(rows, -1)[None], 4))
    np.testing.assert_allclose(diagonals[..., :4], kernels.diagonal(0, 2, 3))
    kept = ~np.isin(pool.owner, pool.owner[rows]) if room else ~np.isin(range(len(x)), rows)
    own = x[rows] - x.mean(0)
    expected = own @ candidates(x, pool.owner, kept, x.mean(0), typical) @ own[:4].T
    size, checked = abs(expected).max((2, 3), keepdims=True), slice(2 if room else 1)
    np.testing.assert_allclose(
        (kernels[:, :, :-1] / size)[checked], (expected / size)[checked], atol=1e-6
    )
    assert not kernels[:, :, -1].any()


@pytest.mark.parametrize("features", [6, 130])
def test_the_stored_factor_adds_up_the_candidates(features):
    pool = pool_of(Encoder(features, pool=7, offset=3.0).episodes(range(12), 30, rows=5, ways=3))
    found, x, typical = in_units(pool)
    each = candidates(x, pool.owner, slice(None), x.mean(0), typical)
    weights = np.random.default_rng(0).random((2, 7)) / abs(each).max((2, 3))
    factor = found.scale_tril(torch.tensor(weights), torch.tensor(0.3).double()).numpy()
    new = np.random.default_rng(1).normal(size=(5, features))
    mapped, centred = factor[0] + new @ factor[1:], new / float(found.unit) - x.mean(0)
    expected = 0.3 + centred @ np.tensordot(weights, each) @ centred.T
    np.testing.assert_allclose(mapped @ mapped.T, expected, rtol=1e-6)


def test_a_class_that_recurs_with_fresh_rows_is_left_out_too():
    encoder = Encoder(200, nuisance=0, pool=None)
    pool = pool_of(encoder.episodes(PAST, 40))
    found = scatter.Scatter(pool, torch.device("cpu"))
    truth = np.array([(encoder.means @ pool.x[rows].mean(0)).argmax() for rows in pool.members])
    kept = found._kept_between(torch.tensor(pool.place[None, :40]))[0].numpy() > 0
    twins = np.isin(truth, truth[:5])[found.largest]
    assert twins.sum() > 10
    assert not kept[twins].any()
    assert kept[~twins].mean() > 0.8
