"""What is worked out once: plans, launches that settings share, counts, and machine code."""

import ctypes

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import torchbounds as tb
from scripts.benchmarks.counting import counting
from tests.kernels.cases import BALL, weights
from torchbounds.bounds import plan
from torchbounds.engine.checkpoint import EvaluationCheckpoint
from torchbounds.kernels import dispatch, fusion, moments
from torchbounds.kernels.cpu import machine_code

ASSEMBLY = "define i64 @stage() {\n ret i64 1729\n}"


def test_a_repeated_call_plans_nothing_and_sees_new_values(monkeypatch, device):
    scale, theta = torch.tensor(1.0, dtype=torch.float64), torch.randn(64, 64, device=device)
    prior = tb.Gaussian(scale)
    tb.regret_bound(prior, theta, BALL)
    monkeypatch.setattr(plan, "_new_plan", pytest.fail)
    monkeypatch.setattr(fusion, "_new_call", pytest.fail)
    scale.data.fill_(2.0)
    found = tb.regret_bound(prior, 3 * theta, tb.Design.ball(64, tb.Logistic(), radius=2.0)).value
    assert_close(found, (3 * theta).square().sum(1) / 8 + 32 * np.log(5))


def test_a_result_never_shares_memory_with_a_later_call():
    theta = torch.randn(64, 64, dtype=torch.float64)
    first = tb.regret_bound(tb.Gaussian(0.5), theta, BALL, phi=0.5)
    expected = first.value.clone()
    first.phi[0].zero_(), first.value.zero_()
    assert_close(tb.regret_bound(tb.Gaussian(0.5), theta, BALL, phi=0.5).value, expected)


def test_an_address_that_is_not_aligned_gets_its_own_launch(fused):
    memory = torch.randn(64 * 64 + 1, device=fused)
    for theta in memory[:-1].view(64, 64), memory[1:].view(64, 64):
        with dispatch.using("reference"):
            expected = tb.regret_bound(tb.Laplace(1.0), theta, BALL).value
        assert_close(
            tb.regret_bound(tb.Laplace(1.0), theta, BALL).value, expected, rtol=2e-6, atol=0
        )


@pytest.mark.parametrize(
    "family",
    [
        tb.Laplace,
        lambda x: tb.SpikeAndSlab(0.5, x),
        lambda x: tb.Laplace(x, torch.linspace(0, 1, 64)),
    ],
)
def test_a_grids_settings_share_launches(fused, family):
    theta, scales = weights((4096, 64), torch.float32).to(fused), [0.5, 1.0, 2.0, 4.0, 8.0]
    if fused == "cpu" and dispatch.backend_on(theta.device) == "cuda":
        theta = theta[:1100]  # for the interpreter

    def launches(scales):
        tb.evaluate(family(1.0), theta, BALL, grid={"scale": scales})
        with counting(fused) as counts:
            result = tb.evaluate(family(1.0), theta, BALL, grid={"scale": scales})
        return counts.operations.count("kernel"), result

    (few, _), (more, result) = launches(scales[:2]), launches(scales)
    assert few == more
    with dispatch.using("reference"):
        each = torch.stack([tb.regret_bound(family(x), theta.double(), BALL).value for x in scales])
    assert_close(
        (result.mean, result.max), (each.mean(1).cpu(), each.amax(1).cpu()), rtol=2e-6, atol=0
    )


@pytest.mark.parametrize("prior", [tb.SpikeAndSlab(0.5, 1.0), tb.StudentT(4.0, 1.0)], ids=str)
def test_a_grid_reads_once_a_chunk(prior, device, monkeypatch):
    monkeypatch.setattr("torchbounds.engine.sweep.is_cheap_to_read", lambda device: False)
    monkeypatch.setattr(EvaluationCheckpoint, "end_round", lambda *_: None)  # It reads a clock.
    chunk, grid = torch.randn(2**13, 16, device=device), {"scale": np.linspace(0.5, 2, 40)}

    def reads_and_chunks(repeats):
        done = []
        with counting(device.type) as counts:
            options = {"grid": grid, "memory": 2**22, "progress": lambda *rows: done.append(rows)}
            tb.evaluate(prior, [chunk] * repeats, BALL, method="closed", **options)
        return np.array([len(counts.reads), len(done)])

    reads_and_chunks(2)
    reads, chunks = reads_and_chunks(8) - reads_and_chunks(2)
    assert reads == chunks > 1


@pytest.mark.parametrize("job", [tb.evaluate, tb.tune])
def test_a_stream_of_unknown_length_is_fused(job):
    with counting("cpu") as counts:
        job(tb.Laplace(1.0), [torch.randn(300, 16)] * 2, BALL)
    assert "erf" not in counts.operations


@pytest.mark.parametrize("loc", [None, 0.3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_counted_bins_stand_for_the_weights(loc, dtype, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(moments, "_FEWEST_COUNTED", 1)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    theta = weights((90, 50), dtype).to(device)
    center = None if loc is None else torch.full((1, 50), loc, dtype=torch.float64, device=device)
    counted, shares = (
        moments.PanelMoments(2.0**-14, 3, device),
        torch.full((1, 1), 0.5, device=device),
    )
    with dispatch.using("cuda"), np.errstate(all="ignore"):
        for half in theta.split(45):
            counted.add(half, center, shares.double().expand(45, 1))
        points, masses = counted.points()
    assert counted.rounding
    sizes = (theta.double() - (loc or 0)).abs()
    for function in torch.ones_like, torch.square, torch.log1p:
        total = function(sizes).sum() / 2
        assert_close(function(points) @ masses[:, 0], total, rtol=counted.rounding, atol=0)


@pytest.fixture
def compiled_anew(tmp_path, monkeypatch):
    """Compiles as a new process would, and says whether the optimiser had to run."""
    monkeypatch.setenv("TORCHBOUNDS_CACHE", str(tmp_path))
    runs, optimise = [], machine_code._object_code
    monkeypatch.setattr(machine_code, "_object_code", lambda *a: runs.append(1) or optimise(*a))

    def run():
        runs.clear()
        engine = machine_code.compiled.__wrapped__(ASSEMBLY)
        assert ctypes.CFUNCTYPE(ctypes.c_int64)(engine.get_function_address("stage"))() == 1729
        return bool(runs)

    return run


def test_machine_code_is_kept_and_a_damaged_file_is_replaced(compiled_anew, tmp_path):
    assert [compiled_anew(), compiled_anew()] == [True, False]
    (file,) = (tmp_path / "kernels").iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    assert [compiled_anew(), compiled_anew()] == [True, False]


def test_a_cache_that_others_can_write_to_is_not_run(compiled_anew, tmp_path):
    compiled_anew()
    (tmp_path / "kernels").chmod(0o777)
    assert compiled_anew()
