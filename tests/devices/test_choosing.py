"""Choosing a device, resuming on another, Apple's GPUs, and ranks."""

import contextlib
import json
import os
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import torchbounds as tb
from tests.cli.running import run, run_json
from tests.devices.cases import (
    DESIGN,
    GPU,
    MODEL,
    SAMPLE,
    THETA,
    assert_same,
    needs_gpu,
    pretend_gpus,
)
from tests.tasks.samples import fitted, table
from torchbounds import devices
from torchbounds.audit import trials
from torchbounds.engine import ranks
from torchbounds.engine.checksum import checksum
from torchbounds.engine.grid import Grid
from torchbounds.engine.opening import choose_device
from torchbounds.runs.events import Events

# Choosing


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        ("no kernel image is available for execution on the device", "cpu"),
        ("out of memory", "cuda"),
    ],
)
def test_auto_leaves_a_card_that_torch_has_no_code_for(monkeypatch, error, expected):
    pretend_gpus(monkeypatch, 1)
    monkeypatch.setattr(torch, "ones", mock.Mock(side_effect=RuntimeError(f"CUDA error: {error}")))
    assert devices.resolve_device("auto").type == expected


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
