import contextlib
import errno
import functools
import itertools
import math
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import torchbounds as tb
from tests.events import read_events
from tests.families import ALL, row_shape, wide
from torchbounds.engine import checkpoint
from torchbounds.engine import evaluate as engine
from torchbounds.engine.checksum import MODULUS, checksum
from torchbounds.engine.running_stats import FineHistogram

BALL = tb.Design.ball(200, tb.Logistic())
THETA = tb.StudentT(3.0, 1.0).sample((301, 5), torch.Generator().manual_seed(0))
PRIOR = tb.Laplace(0.8)
EXPECTED = tb.regret_bound(PRIOR, THETA, BALL)


def sources():
    np.save("theta.npy", THETA)
    np.save("a.npy", THETA[:100].numpy().astype(">f8"))
    np.save("b.npy", np.asfortranarray(THETA[100:]))
    loader = DataLoader(TensorDataset(THETA), batch_size=17)
    chunks = [THETA[:1], THETA[1:1], THETA[1:].numpy()]
    return [
        THETA,
        THETA.numpy(),
        THETA.tolist(),
        "theta.npy",
        ["a.npy", "b.npy"],
        loader,
        chunks,
        iter(chunks),
    ]


@pytest.mark.parametrize("memory", [9000, 2**28])
def test_every_source_gives_every_row(memory, device):
    ordered = EXPECTED.value.sort(descending=True)
    for source in sources():
        found = tb.evaluate(
            PRIOR,
            source,
            BALL,
            out="out.npy",
            overwrite=True,
            memory=memory,
            tail=0.1,
            device=device,
        )
        assert found.rows == 301
        assert_close((found.mean, found.max), (EXPECTED.value.mean(), EXPECTED.value.max()))
        assert [row for row, _ in found.worst] == ordered.indices[:10].tolist()
        assert found.cvar == pytest.approx(
            (ordered.values[:30].sum() + 0.1 * ordered.values[30]) / 30.1
        )
        assert found.quantiles[0.9] == pytest.approx(
            np.quantile(EXPECTED.value, 0.9, method="inverted_cdf")
        )
        assert_close(torch.from_numpy(np.load("out.npy")), EXPECTED.value)
        assert_close(torch.from_numpy(np.load("out.phi.npy")), EXPECTED.phi)


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("likelihood", [tb.Linear(), tb.Softmax()])
def test_every_family_with_a_horizon_for_each_row(name, likelihood):
    prior = ALL[name]
    shape = (1, 3) if name.startswith(("multivariate", "low-rank")) else (4, 3)
    theta = torch.randn(9, *shape)
    design = tb.Design.standardized(torch.arange(9.0).view(9, 1, 1) + 1, likelihood)
    expected = tb.regret_bound(prior, theta, design)
    assert (
        tb.evaluate(prior, theta, design, memory=2500, out="out.npy").rows == expected.value.numel()
    )
    assert_close(torch.from_numpy(np.load("out.npy")), expected.value)
    assert Path("out.phi.npy").exists() == (expected.phi is not None)


def test_one_row_alone():
    for prior in PRIOR, ALL["hierarchical"]:
        row = torch.randn(row_shape(prior), dtype=torch.float64)
        assert_close(tb.evaluate(prior, row, BALL).mean, tb.regret_bound(prior, row, BALL).value)


@pytest.mark.parametrize(
    ("family", "grid"),
    [
        (tb.StudentT, {"df": [0.5, 30], "scale": [1e-3, 1, 50]}),
        (lambda scale: tb.Laplace(scale), {"scale": [0.1, 3], "horizon": [0, 500]}),
        (tb.Gaussian, {"loc": [-1, 0.5], "scale": [0.5, 2]}),
        (tb.SpikeAndSlab, {"spike": [0.2, 0.9], "scale": [0.5, 2]}),
    ],
)
@pytest.mark.parametrize("method", ["closed", "exact"])
@pytest.mark.parametrize(("rows", "out"), [(40, "out.npy"), (9000, None)])
def test_a_grid_equals_its_settings_one_by_one(family, grid, method, rows, out):
    theta = torch.randn(rows, 8, dtype=torch.float64) * torch.logspace(-4, 2, rows)[:, None]
    theta[::7] = 0
    each = []
    for values in itertools.product(*grid.values()):
        setting = dict(zip(grid, values, strict=True))
        design = tb.Design.ball(setting.pop("horizon", 200), tb.Logistic())
        each.append(tb.regret_bound(family(**setting), theta, design, method=method).value)
    each = torch.stack(each).view(*map(len, grid.values()), rows)
    chunks = iter(theta.split(5000))  # It can be read only once.
    found = tb.evaluate(
        family(**setting),
        chunks,
        BALL,
        method=method,
        grid=grid,
        out=out,
        memory=10**4 if out else 2**28,
    )
    assert_close((found.mean, found.max), (each.mean(-1), each.amax(-1)), rtol=1e-9, atol=0)
    assert found.best["mean"] == found.mean.min()
    place = np.unravel_index(each.mean(-1).argmin().item(), each.shape[:-1])
    assert all(
        found.best["parameters"][name] == grid[name][i] for name, i in zip(grid, place, strict=True)
    )
    if out:
        assert_close(torch.from_numpy(np.load(out)), each)


def test_a_grid_over_one_level_of_a_hierarchy():
    theta = torch.randn(6, 4, 3, dtype=torch.float64)
    found = tb.evaluate(
        tb.HierarchicalGaussian([2, 1]), theta, BALL, grid={"scales.1": [0.3, 3]}
    ).mean
    expected = [
        tb.regret_bound(tb.HierarchicalGaussian([2, s]), theta, BALL).value.mean() for s in (0.3, 3)
    ]
    assert_close(found, torch.stack(expected))


def test_a_sampler_depends_on_its_seed_alone():
    def bounds(seed, memory):
        sampler = tb.Sampler(tb.Gaussian(2.0), (5000, 64), seed)
        design = tb.Design.ball(0, tb.Linear())
        tb.evaluate(tb.Gaussian(2.0), sampler, design, out="out.npy", overwrite=True, memory=memory)
        return np.load("out.npy")

    first = bounds(1, 2**28)
    np.testing.assert_allclose(bounds(1, 700_000), first, rtol=1e-6)
    assert len(np.intersect1d(first, bounds(2, 2**28))) < 50
    assert len(np.unique(first)) > 4950
    assert (first.mean(), first.var()) == pytest.approx((32, 32), rel=0.06)  # half a χ² with 64 df


@given(st.integers(1, 3000), st.floats(0.001, 1), st.floats(1e-6, 3))
def test_histogram_answers_err_upward_by_at_most_a_bin(count, level, spread):
    values = np.random.default_rng(count).lognormal(2, spread, count)
    histogram, other = FineHistogram(torch.device("cpu")), FineHistogram(torch.device("cpu"))
    histogram.add(wide(values[::2]))
    other.add(wide(values[1::2]))
    histogram.merge(other.state())
    quantile = np.sort(values)[math.ceil(level * count - 1e-9) - 1]
    assert quantile <= histogram.quantile(level) <= quantile * (1 + 2**-16)
    tail = np.clip(level * count - np.arange(count), 0, 1) @ np.sort(values)[::-1] / (level * count)
    assert tail * (1 - 1e-12) <= histogram.tail_mean(level) <= tail * (1 + 2**-16)


def test_the_checksum_ignores_chunks_and_nothing_else():
    theta = torch.randn(512, 256)
    whole = checksum(theta, 0) % MODULUS
    assert (checksum(theta[:100], 0) + checksum(theta[100:], 100)) % MODULUS == whole
    assert all(
        checksum(x, 0) % MODULUS != whole for x in (2 * theta, -theta, theta.flip(0), theta.flip(1))
    )


def interrupted(source, after=150, **options):
    def progress(done, _):
        if done > after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tb.evaluate(
            PRIOR, source, BALL, run="run", out="out.npy", memory=9000, progress=progress, **options
        )


def test_resume_with_another_chunk_size(monkeypatch):
    monkeypatch.setattr(checkpoint, "_CHECKPOINT_SECONDS", -1)
    interrupted(THETA)
    assert not Path("out.npy").exists()
    with pytest.raises(ValueError, match="pickle"):
        np.load(".out.npy.partial")
    rows, inner = [], engine.Sweep.add
    monkeypatch.setattr(engine.Sweep, "add", lambda *a: rows.append(len(a[2])) or inner(*a))
    for _ in range(2):
        found = tb.evaluate(
            PRIOR, THETA, BALL, run="run", out="out.npy", resume=True, memory=20_000
        )
        assert_close(found.mean, EXPECTED.value.mean())
    assert 0 < sum(rows) < 250
    assert_close(torch.from_numpy(np.load("out.npy")), EXPECTED.value)
    assert [h.histogram_value.num for h in read_events("run").Histograms("rows/bound")] == [301]


@pytest.mark.parametrize(
    "other", [THETA.flip(0), THETA[:20], THETA[:-1], torch.cat([THETA[:-1], THETA[:1]])]
)
def test_resume_on_other_data_is_refused(other, monkeypatch):
    monkeypatch.setattr(checkpoint, "_CHECKPOINT_SECONDS", -1)
    np.save("theta.npy", THETA)
    os.utime("theta.npy", (0, 0))  # Both saves could fall in one tick of the file system's clock.
    interrupted("theta.npy")
    np.save("theta.npy", other)
    with pytest.raises(ValueError, match="different data"):
        tb.evaluate(PRIOR, "theta.npy", BALL, run="run", out="out.npy", resume=True)


def test_a_failure_keeps_the_old_output_and_leaves_no_partial_one(monkeypatch):
    np.save("out.npy", [7.0])
    bad = THETA.clone()
    bad[300, 2] = math.nan
    np.save("a.npy", bad[:200])
    np.save("b.npy", bad[200:])
    with pytest.raises(ValueError, match=r"b\.npy: row 100 holds nan at position 2"):
        tb.evaluate(PRIOR, ["a.npy", "b.npy"], BALL, out="out.npy", overwrite=True, memory=9000)

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*out\.npy"):
        tb.evaluate(PRIOR, THETA, BALL, out="out.npy", overwrite=True)
    assert np.load("out.npy").tolist() == [7]
    assert not list(Path().glob(".*.partial"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": "theta.npy"}, "overwrite the input"),
        ({"out": "link.npy"}, "overwrite the input"),
        ({"out": "out.csv"}, r"\.npy file"),
        ({"grid": {"df": [1.0]}}, "can vary only scale, horizon"),
        ({"grid": {"scale": [1.0, -1.0]}}, "must be positive"),
        ({"grid": {"scale": torch.ones(2000), "horizon": torch.ones(2000)}}, "the limit is"),
        ({"memory": 0}, "memory must be"),
        ({"source": [THETA.float(), THETA]}, "would be rounded"),
        ({"source": []}, "is empty"),
        ({"source": [THETA, THETA[:, :2]]}, "change shape"),
        ({"source": [THETA[:5]], "design": tb.Design.ball(torch.ones(9, 1), tb.Linear())}, "5"),
        ({"source": [THETA], "design": tb.Design.ball(torch.ones(9, 1), tb.Linear())}, "9 rows"),
        ({"source": torch.full((2, 2), 1e30), "prior": tb.Gaussian(1.0)}, "overflows at row 0"),
        ({"prior": tb.HierarchicalGaussian([1, 1]), "source": torch.ones(3)}, r"\(rows, K, n\)"),
    ],
)
def test_bad_input_is_named(options, message):
    np.save("theta.npy", THETA)
    Path("link.npy").symlink_to("theta.npy")
    with pytest.raises(ValueError, match=message):
        tb.evaluate(**{"prior": PRIOR, "source": "theta.npy", "design": BALL} | options)


@pytest.mark.parametrize(
    "name", ["student-t", "spike-and-slab", "hierarchical", "gaussian per feature"]
)
@pytest.mark.parametrize("threads", [1, 2])
def test_a_file_is_summarized_as_it_is_read(name, threads, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    theta = torch.randn(700, 4, 3, dtype=torch.float64)
    design = tb.Design.ball(torch.arange(700.0).view(-1, 1, 1), tb.Linear())
    np.save("theta.npy", theta)
    tb.evaluate(ALL[name], "theta.npy", design, out="out.npy", memory=40_000)
    assert_close(
        torch.from_numpy(np.load("out.npy")), tb.regret_bound(ALL[name], theta, design).value
    )
    theta[[333, 340], 1, 2] = math.nan
    np.save("theta.npy", theta)
    with pytest.raises(ValueError, match="row 333 holds nan"):
        tb.evaluate(ALL[name], "theta.npy", design, memory=40_000)


def another_job(**options):
    tb.evaluate(
        PRIOR, THETA, tb.Design.ball(2, tb.Logistic()), out="out.npy", memory=9000, **options
    )


def stop_early(done, _):
    if done > 50:
        raise KeyboardInterrupt


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize("other_finished", [False, True])
def test_resume_never_adopts_another_jobs_output(finished, other_finished, monkeypatch):
    monkeypatch.setattr(checkpoint, "_CHECKPOINT_SECONDS", -1)
    interrupted(THETA)
    if finished:
        tb.evaluate(PRIOR, THETA, BALL, run="run", out="out.npy", resume=True)
    with contextlib.nullcontext() if other_finished else pytest.raises(KeyboardInterrupt):
        another_job(run="other", overwrite=True, progress=None if other_finished else stop_early)
    tb.evaluate(PRIOR, THETA, BALL, run="run", out="out.npy", resume=True)
    assert_close(torch.from_numpy(np.load("out.npy")), EXPECTED.value)
    assert_close(torch.from_numpy(np.load("out.phi.npy")), EXPECTED.phi)


def test_a_job_stops_when_another_takes_its_output():
    def meanwhile(*_):
        with pytest.raises(KeyboardInterrupt):
            another_job(run="other", progress=stop_early)

    with pytest.raises(OSError, match=r"another job.*out\.npy"):
        tb.evaluate(PRIOR, THETA, BALL, out="out.npy", memory=9000, progress=meanwhile)
    assert not Path("out.npy").exists()
    assert Path(".out.npy.partial").exists()


@pytest.mark.parametrize("rows", [301, 60_000])
def test_a_grid_that_overflows_is_refused(rows):
    with pytest.raises(ValueError, match="overflows"):
        tb.evaluate(tb.Gaussian(1.0), torch.ones(rows, 5), BALL, grid={"scale": [1e-300, 1.0]})


def test_the_best_setting_is_stated_under_its_own_horizon():
    found = tb.evaluate(PRIOR, THETA, BALL, grid={"horizon": [10_000, 10]})
    assert "at most 10 examples" in str(found)
