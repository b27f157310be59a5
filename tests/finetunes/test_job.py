"""`nn.tune` as a job: its run folder, the command, resuming and ranks."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import torchbounds as tb
from tests.cli.running import run, run_json
from tests.events import series
from tests.finetunes.networks import assert_same_prior, finetunes, network, states
from torchbounds.nn.finetunes import passes

FORMAT_1 = Path(__file__).with_name("format_1")


@pytest.fixture
def base():
    base = network()
    torch.save(base.state_dict(), "base.pt")
    Path("past").mkdir()
    for at, state in enumerate(states(finetunes(base, 6))):
        save_file(state, f"past/{at}.safetensors")
    return base


def test_the_command_stores_shows_and_reports_a_run(base, capsys):
    command = "tune", "past", "--base", "base.pt", "--rank", 2, "--memory", "1MB", "--run", "run"
    printed, expected = run_json(capsys, *command), tb.nn.tune(base, "past", rank=2)
    assert printed["explained"] == pytest.approx(expected.explained)
    assert (printed["rank"], printed["rows"], printed["converged"]) == (2, 6, True)
    for where in "run", "run/prior.json":
        assert_same_prior(tb.load_prior(where), expected.prior)
    scale = expected.prior.scales["0.weight"]
    assert series("run", "scale/0.weight")[-1] == (expected.steps, pytest.approx(scale))
    assert run_json(capsys, *command, "--resume") == printed
    status, shown, _ = run(capsys, "tune", "--run", "run", "--resume")
    assert (status, expected.verdict in shown, "no guarantee" in shown) == (0, True, True)
    assert run(capsys, "report", "run")[0] == 0
    page = Path("run/report.html").read_text()
    assert all(x in page for x in (f"{expected.explained:.1%}", "3.weight", "no guarantee"))
    for other in ["export", "run", "--to", "stan"], ["audit", "run"], ["tune", "--prior", "run"]:
        status, _, errors = run(capsys, *other)
        assert (status, "only nn.Adapted can use" in errors) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["past", "--base", "base.pt", "--horizon", "5"], "--horizon cannot be used with --base"),
        (["--base", "base.pt"], "needs the checkpoints"),
        (["past", "--rank", "2"], "--rank needs --base"),
        (["past", "--base", "absent.pt"], "absent.pt: No such file"),
        (["past", "--base", "past"], "should hold one network"),
        (["past", "--horizon", "5", "--likelihood", "logistic"], "give --base"),
    ],
)
def test_the_command_refuses(base, capsys, arguments, message):
    status, _, errors = run(capsys, "tune", *arguments)
    assert (status, message in errors) == (2, True)


def stop_at(text):
    def stop(*said):
        if text in str(said):
            raise KeyboardInterrupt

    return stop


@pytest.fixture
def two_stages(monkeypatch):
    monkeypatch.setattr(passes, "_LEAST_STAGE", 3)
    monkeypatch.setattr(passes, "_SECONDS_BETWEEN_SAVES", 0)


@pytest.mark.parametrize("moment", ["checkpoints: 50%", "(1, ", "prior: 50%"])
def test_a_stopped_run_resumes_to_the_same_prior(base, two_stages, moment):
    with pytest.raises(KeyboardInterrupt):
        tb.nn.tune(base, "past", run="run", status=stop_at(moment), progress=stop_at(moment))
    with pytest.raises(ValueError, match="rank was 8"):
        tb.nn.tune(base, "past", run="run", resume=True, rank=1)
    again = stop_at("checkpoints: 0%")
    resumed = tb.nn.tune("base.pt", "past", run="run", resume=True, status=again)
    assert_same_prior(resumed.prior, tb.nn.tune(base, "past").prior)
    assert_same_prior(tb.load_prior("run"), resumed.prior)
    assert [step for step, _ in series("run", "objective")] == list(range(resumed.steps + 1))


def edit_a_checkpoint(*_):
    with open("past/3.safetensors", "r+b") as file:
        file.seek(-20, 2)
        file.write(b"\1")


def test_changed_files_are_noticed(base):
    tb.nn.tune("base.pt", "past", run="run")
    shutil.copytree("past", "copies")
    assert tb.nn.tune("base.pt", "copies", run="run", resume=True).rows == 6
    with pytest.raises(ValueError, match=r"3.safetensors \[3.weight\] changed while"):
        tb.nn.tune("base.pt", "past", run="other", progress=edit_a_checkpoint)
    assert not Path("other/network.npy").exists()
    with pytest.raises(ValueError, match="different data"):
        tb.nn.tune("base.pt", "past", run="run", resume=True)


def test_checkpoints_that_are_refused_leave_the_folder_free(base):
    with pytest.raises(ValueError, match="duplicate"):
        tb.nn.tune(base, ["past/0.safetensors"] * 2, run="run")
    assert tb.nn.tune(base, "past", run="run").rows == 6


def test_a_users_file_is_never_replaced(base):
    Path("run").mkdir()
    Path("run/network.npy").write_text("mine")
    with pytest.raises(ValueError, match=r"already holds a network.npy"):
        tb.nn.tune(base, "past", run="run")


def test_a_tensor_of_several_segments_is_stored_and_checked():
    size = 2**22 + 5
    past = [{"w": at + torch.randn(size)} for at in (2, 3)]
    tuned = tb.nn.tune({"w": torch.zeros(size)}, past, rank=0, run="run")
    expected = tuned.shrinkage * (past[0]["w"] + past[1]["w"]) / 2
    torch.testing.assert_close(tb.load_prior("run").mean["w"], expected)


@pytest.mark.parametrize("damage", ["a bit", "cut short", "deleted", "a scale"])
def test_damage_is_named(damage):
    shutil.copytree(FORMAT_1, "run")
    file, described = Path("run/network.npy"), json.loads(Path("run/prior.json").read_text())
    data = file.read_bytes()
    if damage == "a scale":
        described["moving"][0]["scale"] = "wide"
        Path("run/prior.json").write_text(json.dumps(described))
    elif damage == "deleted":
        file.unlink()
    else:
        file.write_bytes(data[:-4] if damage == "cut short" else data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(ValueError, match=r"prior\.json is damaged|network\.npy"):
        tb.load_prior("run")


def format_1_job():
    """In sixty-fourths, which every machine computes exactly."""
    base, numbers = torch.nn.Linear(20, 2), torch.arange(40).view(2, 20)
    base.load_state_dict({"weight": numbers / 64, "bias": torch.ones(2)})
    moves = [1 + (numbers**2 * at % 17 - 8) / 64 for at in range(1, 5)]
    return base, [{"weight": base.weight + move, "bias": base.bias} for move in moves]


def test_format_1_opens():
    shutil.copytree(FORMAT_1, "run")
    base, past = format_1_job()
    tuned = tb.nn.tune(base, past, rank=1, run="run", resume=True)
    mean = tuned.shrinkage * (torch.stack([x["weight"] for x in past]).mean(0) - base.weight)
    torch.testing.assert_close(tuned.prior.mean["weight"], mean)
    model = tb.nn.Adapted(base, tb.load_prior("run"))
    model.load_state_dict(torch.load("run/adapted.pt"))  # It has z = 1 and ε = 0.
    expected = base.weight + mean + tuned.prior.directions["weight"][0]
    torch.testing.assert_close(model.merged().weight, expected)


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_ranks_share_the_job_and_train_under_ddp(base, monkeypatch, tmp_path):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    x = torch.randn(2, 5, 12)
    torch.save((base, "past", x), "job.pt")
    command = [sys.executable, Path(__file__).with_name("rank.py")]
    ranks = [subprocess.Popen([*command, rank, tmp_path]) for rank in "01"]
    try:
        assert [rank.wait(timeout=120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    model = tb.nn.Adapted(base, prior := tb.nn.tune(base, "past").prior)
    (model(x.flatten(0, 1)).square().sum() / 2).backward()
    for rank in "01":
        expected = [prior.vectors, prior.vectors, model.shared.grad]
        torch.testing.assert_close(torch.load(f"{rank}.pt"), expected)
    assert_same_prior(tb.load_prior("run"), prior)
