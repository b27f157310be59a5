"""Choosing a device, and what goes wrong only off the CPU. Without a GPU, one is imitated."""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import threading
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch

import torchbounds as tb
from tests.cli.running import run, run_json
from tests.tasks.samples import fitted, table, tasks_of
from torchbounds import devices
from torchbounds.audit import trials
from torchbounds.engine import ranks
from torchbounds.engine.checksum import checksum
from torchbounds.engine.grid import Grid
from torchbounds.engine.opening import choose_device
from torchbounds.engine.sweep import Sweep
from torchbounds.export.targets import export
from torchbounds.inference.population import Noise
from torchbounds.io.rows import Rows
from torchbounds.io.weights import open_weights
from torchbounds.report.page import write_report
from torchbounds.runs.events import Events
from torchbounds.runs.stored import Stored

GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")
DESIGN = tb.Design.ball(100, tb.Logistic())
FLAGS = ["--horizon", "100", "--likelihood", "logistic"]
SAMPLE = ["--sample", "laplace", "--shape", "200,3", *FLAGS, "--run", "drawn"]
MODEL = ["--task", "shop", "--target", "y", "--features", "a,b"]
MODEL += ["--covariance", "diagonal", "--noise", "pooled"]
THETA = np.random.default_rng(0).laplace(size=(101, 6))
FULL = "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has 1.50 GiB free. Of the allocated"


def pretend_gpus(monkeypatch, count, **environment):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: f"Card {device.index}")
    for name, value in environment.items():
        monkeypatch.setenv(name, str(value))


def assert_same(found, expected):
    assert found.rows == expected.rows
    torch.testing.assert_close(found.mean, expected.mean, rtol=1e-6, atol=0)
    torch.testing.assert_close(found.max, expected.max, rtol=1e-6, atol=0)
    assert found.quantiles == pytest.approx(expected.quantiles, rel=3e-5)
    assert (found.cvar or 0) == pytest.approx(expected.cvar or 0, rel=3e-5)
    assert [row for row, _ in found.worst] == [row for row, _ in expected.worst]


# Choosing


@pytest.mark.parametrize(
    ("count", "environment", "expected"),
    [
        (0, {}, "cpu"),
        (2, {}, "cuda:0"),
        (4, {"LOCAL_RANK": 3, "LOCAL_WORLD_SIZE": 4}, "cuda:3"),
        (2, {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 4}, "cpu"),
    ],
)
def test_auto_is_a_gpu_if_every_rank_has_one(monkeypatch, count, environment, expected):
    pretend_gpus(monkeypatch, count, **environment)
    assert str(devices.resolve_device("auto")) == expected


def test_every_command_says_which_device_it_took(capsys):
    table(tasks=6, rows=(6, 9)).to_csv("t.csv", index=False)
    said = f"device: cuda:0 ({torch.cuda.get_device_name(0)})" if GPU else "device: cpu"
    for command in (
        ["tune", "--max-steps", "2"],
        ["evaluate", *SAMPLE],
        ["fit", "t.csv", *MODEL, "--run", "fit"],
        ["compare", "t.csv", *MODEL, "--folds", "2"],
        ["certify", "fit", "t.csv"],
    ):
        status, printed, errors = run(capsys, *command, "--json")
        assert (status, errors.splitlines().count(said)) == (0, 1), errors
        assert isinstance(json.loads(printed), dict)
        assert "[default: auto]" in " ".join(run(capsys, command[0], "--help")[1].split())


@pytest.mark.parametrize(("rank", "said"), [(0, "device: cuda:0 (Card 0)\n"), (1, "")])
def test_only_the_leading_rank_names_its_card(monkeypatch, capsys, rank, said):
    from torchbounds.cli.options import take_device

    pretend_gpus(monkeypatch, 2, RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=2)
    assert take_device("auto") == torch.device("cuda", rank)
    assert tuple(capsys.readouterr()) == ("", said)


def test_python_takes_auto():
    kind, frame, prior = "cuda" if GPU else "cpu", table(), tb.Gaussian(1.0)
    assert_same(tb.evaluate(prior, THETA, DESIGN, device="auto"), tb.evaluate(prior, THETA, DESIGN))
    assert tb.tune(prior, THETA, DESIGN, device="auto").prior.scale.device.type == kind
    result = fitted(frame, device="auto")
    assert result.posterior(frame, device="auto").mean.device.type == kind
    assert result.predict(frame, device="auto").mean.device.type == kind
    assert tb.certify(result, frame, device="auto").log_loss == pytest.approx(result.log_loss)


# Resuming


def record_draws(kind):
    path = Path("drawn/settings.json")
    settings = {k: v for k, v in json.loads(path.read_text()).items() if k != "draws"}
    path.write_text(json.dumps(settings | ({"draws": kind} if kind else {})))


@pytest.mark.parametrize("recorded", ["cpu", None])
@pytest.mark.parametrize("command", ["evaluate", "tune"])
def test_auto_resumes_the_cpus_draws_on_the_cpu(monkeypatch, capsys, command, recorded):
    first = run_json(capsys, command, *SAMPLE, "--device", "cpu")
    record_draws(recorded)
    Path("drawn/result.json").unlink()
    with monkeypatch.context() as patch:
        pretend_gpus(patch, 1)
        sampler = tb.Sampler(tb.Laplace(1.0), (200, 3))
        assert choose_device("auto", sampler, "drawn").type == "cpu"
        for others in (
            ("auto", THETA, "drawn"),
            ("auto", sampler, "new"),
            ("cuda", sampler, "drawn"),
        ):
            assert choose_device(*others).type == "cuda"
    assert run_json(capsys, command, *SAMPLE, "--resume") == first


@pytest.mark.parametrize(
    "command",
    [
        ["evaluate"],
        ["tune", "--prior", "gaussian,laplace"],
        ["tune"],
    ],
)
def test_draws_of_two_kinds_of_device_are_never_mixed(capsys, command, device):
    run_json(capsys, *command, *SAMPLE, "--device", device)
    assert json.loads(Path("drawn/settings.json").read_text())["draws"] == device.type
    record_draws("cuda")
    status, _, errors = run(capsys, *command, *SAMPLE, "--resume", "--device", "cpu")
    assert (status, "drawn on cuda" in errors, "--device cuda" in errors) == (2, True, True)


@needs_gpu
@pytest.mark.parametrize(("first", "then"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_run_on_a_file_resumes_on_another_device(monkeypatch, first, then):
    def stop(done, total):
        if done > 50:
            raise KeyboardInterrupt

    monkeypatch.setattr("torchbounds.engine.checkpoint._CHECKPOINT_SECONDS", -1)
    np.save("w.npy", THETA)
    job = tb.Laplace(1.0), "w.npy", DESIGN
    with pytest.raises(KeyboardInterrupt):
        tb.evaluate(*job, run="r", memory=5e3, device=first, progress=stop)
    assert_same(tb.evaluate(*job, run="r", resume=True, device=then), tb.evaluate(*job))


# Apple's GPUs


class OnMps(torch.Tensor):
    """Says that it is on MPS, and like MPS cannot be widened until it has been moved."""

    device, is_mps = torch.device("mps"), True

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is torch.Tensor.double or any(a is torch.float64 for a in args):
            raise TypeError("MPS has no float64")
        result = super().__torch_function__(function, types, args, kwargs)
        to_host = function is torch.Tensor.to and str(args[1]) == "cpu"
        moved = to_host or function is torch.Tensor.cpu
        return result.as_subclass(torch.Tensor) if moved else result


def test_tensors_leave_mps_before_they_are_widened():
    plain = torch.tensor([0.5, 2.0])
    values = plain.as_subclass(OnMps)
    prior = tb.Gaussian(plain)._map(lambda *_: values)
    assert checksum(values[None], 3) == checksum(plain[None], 3)
    assert Grid.of({"scale": values}, tb.Gaussian(1.0), DESIGN).axes["scale"].tolist() == [0.5, 2]
    assert trials.small_copy(prior, 1, 1).scale.tolist() == [0.5]
    mixture = tb.Mixture(components=[prior, prior], weights=[0.5, 0.5])
    assert trials.small_copy(mixture, 1, 1).components[1].scale.dtype == torch.float64
    drawn = (
        tb.Sampler(p, (3, 2), dtype=torch.float64).whole() for p in (prior, tb.Gaussian(plain))
    )
    assert torch.equal(*drawn)
    with Events(Path(), "mps") as events:
        events.histogram("values", values, 0)


# Ranks


@pytest.mark.parametrize(
    ("config", "computing", "expected"),
    [
        ("cuda:nccl", "cpu", "cuda:2"),
        ("cuda:nccl", "cuda:1", "cuda:1"),
        ("cpu:gloo,cuda:nccl", "cuda:1", "cpu"),
    ],
)
def test_a_group_with_no_named_backend_exchanges_where_it_can(
    monkeypatch, config, computing, expected
):
    pretend_gpus(monkeypatch, 4, LOCAL_RANK=2)
    group = mock.Mock(**{"get_backend.return_value": "undefined", "get_world_size.return_value": 4})
    group.get_backend_config.return_value, group.group.WORLD.bound_device_id = config, None
    monkeypatch.setattr(ranks, "dist", group)
    monkeypatch.setattr(torch.cuda, "device", current := mock.MagicMock())
    found, tensor = ranks.Ranks.current(True, torch.device(computing)), mock.Mock()
    found.sum(tensor)
    found.gather(None)
    tensor.detach().to.assert_called_once_with(torch.device(expected), copy=True)
    assert [str(call.args[0]) for call in current.call_args_list] == [expected] * 2 * (
        expected != "cpu"
    )


def test_nccl_is_destroyed_after_success_only_and_never_hangs(monkeypatch):
    pretend_gpus(monkeypatch, 2, RANK=1, WORLD_SIZE=2)
    group, peer, gpu = mock.Mock(), threading.Event(), torch.device("cuda:1")
    group.is_initialized.return_value = False
    monkeypatch.setattr(ranks, "dist", group)
    monkeypatch.setattr(torch.cuda, "set_device", mock.Mock())
    with contextlib.suppress(ranks.RankLost), ranks.torchrun_job(gpu):
        raise ranks.RankLost
    group.destroy_process_group.assert_not_called()
    with ranks.torchrun_job(gpu) as distributed:
        assert distributed
    group.destroy_process_group.assert_called_once()
    monkeypatch.setattr(ranks, "_LEAVING_SECONDS", 0.01)
    left = []
    group.destroy_process_group.side_effect = lambda: left.append(peer.wait(20))
    with ranks.torchrun_job(gpu):
        pass
    assert not left
    peer.set()


ONE_RANK = """
import dataclasses, sys, torch, torch.distributed as dist
import torchbounds as tb
from torchbounds.engine import ranks

def work():
    # One rank would skip every exchange, so it is told that there are two.
    group = dataclasses.replace(ranks.Ranks.current(True), size=2)
    assert group.sum(torch.ones(3)).tolist() == [1, 1, 1]
    assert group.max(torch.ones(3, device=device)).device == device
    assert group.from_leader(lambda: "word") == "word"
    job = tb.Gaussian(1.0), torch.ones(9, 3), tb.Design.ball(9, tb.Logistic())
    assert tb.evaluate(*job, device=device, distributed=True).rows == 9

device = torch.device(sys.argv[1])
dist.init_process_group(init_method=sys.argv[2] + "1", rank=0, world_size=1)
work()
dist.destroy_process_group()
with ranks.joined(device, sys.argv[2] + "2"):
    work()
    print(dist.get_backend())
print(dist.is_initialized())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_one_real_rank(device):
    loopback = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    done = subprocess.run(
        [
            sys.executable,
            "-c",
            ONE_RANK,
            str(devices.resolve_device(device)),
            Path("m").resolve().as_uri(),
        ],
        env=os.environ | loopback | {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr
    # gloo is destroyed later, as Python exits.
    assert done.stdout.split()[-2:] == (
        ["nccl", "False"] if device.type == "cuda" else ["gloo", "True"]
    )
    assert "destroy_process_group() was not called" not in done.stderr


# Batched linear algebra


def test_no_decomposition_gets_more_matrices_than_the_device_takes(monkeypatch):
    def results():
        linear, labels = table(spread=0.5), table("softmax", tasks=12)
        model = fitted(linear, noise="per-task", max_steps=3)
        sharp = model._model.population._replace(noise=Noise(1e-5, 0.5))  # This takes the SVD.
        sharp = dataclasses.replace(
            model, _model=dataclasses.replace(model._model, population=sharp)
        )
        chances = fitted(labels, "softmax", max_steps=2).predict(labels).mean
        return model.covariance, sharp.posterior(linear).mean, chances

    expected = results()
    monkeypatch.setitem(devices._MOST_MATRICES, "cpu", 7)
    with (
        mock.patch("torch.linalg.eigh", wraps=torch.linalg.eigh) as eigh,
        mock.patch("torch.linalg.svd", wraps=torch.linalg.svd) as svd,
    ):
        torch.testing.assert_close(results(), expected)
    assert [max(len(call.args[0]) for call in spy.call_args_list) for spy in (eigh, svd)] == [7, 7]


@needs_gpu
def test_fit_takes_40000_tasks_with_their_own_noise():
    frame = table(tasks=40_000, rows=(4, 7), spread=0.5)
    result = fitted(frame, noise="per-task", device="cuda")
    assert result.converged
    assert result.noise_spread == pytest.approx(0.5, abs=0.1)
    assert result.log_loss == pytest.approx(tb.certify(result, frame).log_loss, rel=1e-8)


@needs_gpu
@pytest.mark.parametrize("likelihood", ["linear", "logistic", "softmax"])
def test_the_other_batched_calls_take_more_tasks_than_a_grid_has_blocks(likelihood):
    few, copies = table(likelihood, rows=(2, 4)), 1700
    many = pd.concat([few.assign(shop=few.shop + 40 * copy) for copy in range(copies)])
    result = fitted(few, likelihood, max_steps=5, covariance="diagonal")
    found = tb.certify(result, many, device="cuda")
    assert found.tasks > 2**16
    assert found.log_loss == pytest.approx(copies * tb.certify(result, few).log_loss, rel=1e-4)
    chances = result.predict(many, device="cuda").mean[-len(few) :]
    torch.testing.assert_close(chances.cpu(), result.predict(few).mean, rtol=0, atol=0.02)


# The default device


@contextlib.contextmanager
def default_elsewhere():
    """A meta tensor has no values, so any that strays into the work makes it fail."""
    torch.set_default_device("cuda" if GPU else "meta")
    try:
        yield torch.get_default_device()
    finally:
        torch.set_default_device(None)


def test_results_do_not_depend_on_the_default_device(device):
    np.save("w.npy", THETA)
    frame, prior, labels = table(tasks=8, rows=(6, 9)), tb.Laplace(1.0), table("logistic", tasks=8)
    model = {"covariance": "diagonal", "noise": "pooled", "device": device}

    def results(folder):
        bounds = tb.evaluate(prior, "w.npy", DESIGN, out="b.npy", run=folder, device=device)
        grid = tb.evaluate(prior, "w.npy", DESIGN, grid={"scale": [1, 2]}, device=device)
        result = fitted(frame, run=f"{folder}-fit", device=device)
        arrays = tb.Tasks.from_arrays(frame[["a"]].to_numpy().tolist(), frame.y, frame.shop)
        known = tb.Tasks.from_coefficients([[1.0], [2.0]], standard_errors=[[1.0], [1.0]])
        played = trials.play(prior, DESIGN, (1, 1), horizons=2, count=2, steps=1)
        assert write_report(Path(folder)).exists()
        assert "Laplace" in export(Stored.read(folder), "torch")
        return [
            bounds.mean,
            grid.mean,
            open_weights("w.npy").whole(),
            tb.load_prior(folder).scale,
            Stored.read(folder).design().horizon,
            tb.Fitted.load(f"{folder}-fit").covariance,
            tb.certify(result, frame, device=device).per_task,
            result.posterior(frame, device=device).mean,
            fitted(labels, "logistic", max_steps=2).predict(labels, device=device).mean,
            tb.compare(tasks_of(frame), "linear", folds=2, **model).results[0]["log_loss"],
            arrays.rows + len(known),
            played.judge(lambda *game: tb.regret_bound(*game).value)["tightness"],
        ]

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        expected = results("plain")
        with default_elsewhere() as default:
            found = results("elsewhere")
            assert torch.get_default_device() == default
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-7)


def test_a_callers_chunks_are_made_under_the_callers_default_device():
    seen = []

    def chunks():
        for part in np.array_split(THETA, 3):
            seen.append(torch.empty(0).device)
            yield part

    prior = tb.Gaussian(1.0)
    with default_elsewhere() as default:
        found = tb.evaluate(prior, chunks(), DESIGN)
    assert seen == [default] * 3
    assert_same(found, tb.evaluate(prior, THETA, DESIGN))


@needs_gpu
def test_priors_and_designs_made_under_a_cuda_default_are_taken(device):
    def results():
        prior, design = tb.StudentT(4.0, [1.0] * 6), tb.Design.ball(100, tb.Linear(2.0))
        job = prior, "w.npy", design
        played = trials.play(prior, design, (1, 1), horizons=2, count=2, steps=1)
        grid = tb.evaluate(*job, grid={"df": [3, 5], "horizon": [9, 99]}, device=device)
        return tb.evaluate(*job, out="b.npy", device=device).mean, grid.mean, played.regret

    np.save("w.npy", THETA)
    with default_elsewhere():
        found = results()
    torch.testing.assert_close(found, results())


def test_warnings_point_at_the_callers_line():
    frame = table()
    result, gappy = fitted(frame), frame.assign(y=frame.y.mask(frame.index == 0))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tb.certify(result, gappy)
        result.predict(frame.assign(shop=-1), given=frame)
        tb.fit(tasks_of(frame), "linear", covariance="full", noise="pooled", max_steps=1)
    assert len(caught) >= 3
    assert {warning.filename for warning in caught} == {__file__}


# Running out of memory


def room_for(monkeypatch, rows):
    """More rows than this fail at the worst moment: when all their results have been recorded."""
    add, sizes = Sweep.add, []

    def add_or_fail(self, stats, theta, start):
        add(self, stats, theta, start)
        sizes.append(len(theta))
        if len(theta) > rows(start):
            raise torch.OutOfMemoryError(FULL)

    monkeypatch.setattr(Sweep, "add", add_or_fail)
    return sizes


@pytest.mark.parametrize("grid", [None, {"scale": [0.5, 2.0]}])
@pytest.mark.parametrize("kind", ["tensor", "npy", "parquet", "iterator", "sampler"])
def test_evaluate_halves_its_chunk_and_counts_each_row_once(monkeypatch, device, kind, grid):
    np.save("w.npy", THETA)
    pd.DataFrame(THETA).rename(columns="w{}".format).to_parquet("w.parquet", row_group_size=30)
    source = {
        "tensor": lambda: torch.tensor(THETA, device=device),
        "iterator": lambda: iter(torch.tensor(THETA, device=device).split(7)),
        "sampler": lambda: tb.Sampler(tb.Laplace(1.0), THETA.shape, dtype=torch.float64),
    }.get(kind, lambda: f"w.{kind}")
    design = tb.Design.ball(np.arange(1.0, 102)[:, None], tb.Logistic())
    job = {"design": design, "grid": grid, "device": device}
    expected = tb.evaluate(tb.Laplace(1.0), source(), out="whole.npy", **job)
    sizes = room_for(monkeypatch, lambda start: 101 if start == 0 else 5)
    job |= {"out": "pieces.npy", "run": "r", "memory": 8e3}
    assert_same(tb.evaluate(tb.Laplace(1.0), source(), **job), expected)
    np.testing.assert_allclose(np.load("pieces.npy"), np.load("whole.npy"), rtol=1e-9)
    assert sizes[2] == sizes[1] // 2
    assert 1 < sum(size > 5 for size in sizes) <= 5  # The size that fits is remembered.
    assert_same(tb.evaluate(tb.Laplace(1.0), source(), resume=True, **job), expected)


def test_a_chunk_that_does_not_fit_while_being_read_ahead_is_read_again():
    class Crowded(Rows):
        failures = 1

        def read(self, start, out):
            if start > 40 and self.failures:
                self.failures = 0
                raise torch.OutOfMemoryError(FULL)
            out.copy_(torch.tensor(THETA[start : start + len(out)]))

    rows = Crowded("w", THETA.shape, torch.float64)
    found = tb.evaluate(tb.Laplace(1.0), rows, DESIGN, memory=3e3)
    assert not rows.failures
    assert_same(found, tb.evaluate(tb.Laplace(1.0), THETA, DESIGN))


@needs_gpu
@pytest.mark.parametrize("kind", ["npy", "iterator", "sampler"])
def test_evaluate_goes_on_when_the_gpu_really_is_full(caplog, kind):
    theta, prior = torch.randn(2**18, 512), tb.Gaussian(1.0)  # 512 MiB
    if kind == "npy":
        np.save("w.npy", theta.numpy())
    source = {"npy": "w.npy", "iterator": theta.split(2**16)}.get(kind)
    job = prior, source or tb.Sampler(prior, theta.shape), DESIGN
    expected = tb.evaluate(*job, device="cuda")
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 3 * 2**27
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        with caplog.at_level("INFO", "torchbounds"):
            found = tb.evaluate(*job, device="cuda", memory=2**32, run="r")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "halving" in caplog.text
    assert_same(found, expected)


def test_one_row_that_does_not_fit_is_a_clear_error(monkeypatch, capsys):
    np.save("w.npy", THETA)
    room_for(monkeypatch, lambda start: 0)
    with pytest.raises(torch.OutOfMemoryError, match=r"^even one row of w\.npy does not fit"):
        tb.evaluate(tb.Gaussian(1.0), "w.npy", DESIGN, out="b.npy")
    assert os.listdir() == ["w.npy"]
    status, printed, errors = run(capsys, "evaluate", "w.npy", *FLAGS, "--json")
    assert (status, printed) == (1, "")
    assert errors.splitlines()[-1].startswith("error: even one row of w.npy")


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError(FULL), RuntimeError("CUDA error: out of memory\nFor debugging")],
)
def test_other_work_that_does_not_fit_says_what_to_do(capsys, error):
    with (
        mock.patch("torch.linalg.qr", side_effect=error),
        pytest.raises(torch.OutOfMemoryError, match="--device cpu"),
    ):
        fitted(table())
    with mock.patch("torchbounds.tuning.tune.tune", side_effect=error):
        status, _, errors = run(capsys, "tune")
    assert status == 1
    assert errors.splitlines()[-1].startswith("error: this job does not fit")


def test_other_errors_are_not_taken_for_a_lack_of_memory(capsys):
    with (
        mock.patch("torch.linalg.qr", side_effect=RuntimeError("other")),
        pytest.raises(RuntimeError, match=r"^other$"),
    ):
        run(capsys, "fit")
