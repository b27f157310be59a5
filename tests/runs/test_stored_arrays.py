"""One changed bit in any stored array is noticed, and arrays without a digest still open."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import torchbounds as tb
from tests.heads.samples import PAST, Encoder, tasks_of
from tests.tasks.samples import table
from torchbounds.engine import checkpoint
from torchbounds.export.targets import export
from torchbounds.runs.stored import Stored

TESTS = Path(__file__).parents[1]
THETA = np.random.default_rng(0).normal(size=(300, 3))


def flip_a_bit(path, at=-5):
    """By default far down a float64's fraction, so that the value stays plausible."""
    data = bytearray(Path(path).read_bytes())
    data[at] ^= 1
    Path(path).write_bytes(data)


@pytest.fixture(scope="module")
def fits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fits")
    for seed in 0, 1:
        tasks = tb.Tasks.from_formula("y ~ a + (1 | shop)", table(tasks=8 + seed, seed=seed))
        tb.fit(tasks, "linear", run=folder / str(seed))
    return folder


@pytest.mark.parametrize("name", ["draws.safetensors", "past_tasks.json"])
def test_a_fits_draws_and_names(fits, name):
    shutil.copytree(fits / "0", "r")
    path = Path("r", name)
    data = path.read_bytes()
    places = range(0, len(data), 41) if name[0] == "d" else [data.index(b"3")]
    for at in places:
        flip_a_bit(path, at)
        with pytest.raises(ValueError, match=name):
            tb.Fitted.load("r")
        path.write_bytes(data)
    shutil.copy(fits / "1" / name, path)
    with pytest.raises(ValueError, match=f"{name} is damaged, or is another run's"):
        tb.Fitted.load("r")


def test_a_run_that_has_lost_its_draws_gives_means_but_no_intervals(fits):
    shutil.copytree(fits / "0", "r")
    Path("r/draws.safetensors").unlink()
    whole, without = (tb.Fitted.load(run).posterior(table(tasks=8)) for run in (fits / "0", "r"))
    assert without.mean.equal(whole.mean)
    with pytest.raises(ValueError, match=r"draws\.safetensors is missing"):
        without.interval()


def test_draws_without_a_digest_open_unless_they_are_impossible():
    shutil.copytree(TESTS / "tasks/format_1_with_draws", "r")
    low, high = tb.Fitted.load("r").posterior(table(tasks=8)).interval()
    # As the version that stored the run gave them.
    np.testing.assert_allclose(
        [low[0], high[0]], [[6.102475, 0.202078], [12.937641, 0.330023]], 1e-5
    )
    path = Path("r/draws.safetensors")
    path.write_bytes(path.read_bytes()[:-80] + bytes(80))
    with pytest.raises(ValueError, match=r"draws\.safetensors is damaged"):
        tb.Fitted.load("r")


@pytest.mark.parametrize("job", [tb.tune, tb.evaluate, None])
def test_a_designs_inputs(job):
    inputs = np.arange(15.0).reshape(5, 3)
    if job is None:
        shutil.copytree(TESTS / "runs/format1/inputs", "r")
    else:
        job(tb.Gaussian(1.0), THETA, tb.Design.from_inputs(inputs, tb.Linear()), run="r")
    assert Stored.read("r").design().inputs.tolist() == inputs.tolist()
    flip_a_bit("r/inputs.npy")
    with pytest.raises(ValueError, match=r"inputs\.npy is damaged"):
        Stored.read("r").design()


def test_a_heads_factor():
    tb.fit(tasks_of(Encoder(8).episodes(PAST, 12)), "softmax", exchangeable=True, run="r")
    code = export(Stored.read("r"), "torch")
    exec(code, {})
    flip_a_bit("r/scale_tril.npy")
    for read in tb.load_prior, tb.Fitted.load, lambda _: exec(code, {}):
        with pytest.raises(ValueError, match=r"scale_tril\.npy is damaged"):
            read("r")


def test_a_learners_file():
    learner = tb.Learner(tb.Gaussian(1.0), "linear", 3)
    learner.update([1.0, 2.0, 3.0], 0.5)
    learner.save("state")
    data = Path("state").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    tensors = json.loads(data[8:start])
    del tensors["__metadata__"]
    for first, stop in (tensor["data_offsets"] for tensor in tensors.values()):
        if stop > first:
            flip_a_bit("state", start + first)
            with pytest.raises(ValueError, match="state is damaged"):
                tb.Learner.load("state")
            Path("state").write_bytes(data)


@pytest.mark.parametrize("damaged", [False, True])
def test_unfinished_bounds_are_kept_only_if_they_are_whole(monkeypatch, damaged):
    def stop(done, _):
        if done > 150:
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoint, "_CHECKPOINT_SECONDS", -1)
    job = tb.Gaussian(1.0), THETA, tb.Design.ball(100, tb.Linear())
    options = {"run": "r", "out": "out.npy", "memory": 5000}
    with pytest.raises(KeyboardInterrupt):
        tb.evaluate(*job, **options, progress=stop)
    if damaged:
        flip_a_bit(".out.npy.partial", 512 + 6)
    starts, write = [], checkpoint.Outputs.write
    monkeypatch.setattr(
        checkpoint.Outputs, "write", lambda *given: starts.append(given[1]) or write(*given)
    )
    tb.evaluate(*job, **options, resume=True)
    assert (starts[0] == 0) == damaged
    np.testing.assert_allclose(np.load("out.npy"), (THETA**2).sum(1) / 2 + 1.5 * np.log1p(100 / 3))
