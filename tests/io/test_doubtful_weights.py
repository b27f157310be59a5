"""What only passes for weights is refused, and what only looks doubtful is read."""

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file

import torchbounds as tb
from tests.cli.running import run, run_json
from tests.io.test_weights import FRAME, TENSOR, THETA, assert_holds
from torchbounds.io.weights import open_weights

BALL, JOB = tb.Design.ball(100, tb.Linear()), ["--horizon", "100", "--likelihood", "linear"]
COUNT = np.arange(len(THETA))
WRITERS = {"w.csv": "to_csv", "w.parquet": "to_parquet", "w.xlsx": "to_excel"}


def mean_bound(rows):
    """Under N(0, 1)."""
    n = rows.shape[-1]
    return pytest.approx(((rows**2).sum(-1) / 2 + n / 2 * np.log1p(100 / n)).mean())


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize(
    "column", [2015 + COUNT % 9, 2015.0 + COUNT % 9, 2024 + 0 * COUNT, 1 + COUNT % 3, COUNT % 2]
)
def test_whole_numbers_among_weights_are_asked_about(name, column):
    frame = FRAME.assign(year=column)
    getattr(frame, WRITERS[name])(name, index=False)
    for source in name, frame:
        with pytest.raises(ValueError, match="only whole numbers in 'year'"):
            tb.evaluate(tb.Gaussian(1.0), source, BALL)
    np.testing.assert_allclose(open_weights(name, list(FRAME)).whole(), THETA)
    np.testing.assert_allclose(open_weights(name, "*").whole(), frame)


@pytest.mark.parametrize(
    "frame",
    [
        FRAME.assign(pruned=0),
        FRAME.assign(fixed=1.0),
        pd.DataFrame({"a": [0.5, 1.5], "b": [2, -1]}),
        pd.DataFrame({"a": -COUNT, "b": 100 * COUNT}),
    ],
)
def test_weights_may_be_whole(frame):
    frame.to_csv("w.csv", index=False)
    np.testing.assert_allclose(open_weights("w.csv").whole(), frame)


def test_one_column_without_a_heading_may_be_one_vector():
    np.savetxt("w.txt", THETA[0])
    with pytest.raises(ValueError, match=r"one θ\* or many"):
        open_weights("w.txt")
    np.testing.assert_allclose(open_weights("w.txt", "column1").whole(), THETA[0, :, None])


@pytest.mark.parametrize(
    ("name", "shape"), [("w.npy", (6, 4, 3, 3)), ("w.npy", (6, 2, 1, 7)), ("conv1.npy", (6, 4, 5))]
)
def test_the_commands_ask_about_a_convolution(capsys, name, shape):
    kernel = np.random.default_rng(0).normal(size=shape)
    np.save(name, kernel)
    for command in "tune", "evaluate":
        status, _, errors = run(capsys, command, name, *JOB)
        assert (status, "--flatten" in errors) == (2, True)
    flat = run_json(capsys, "evaluate", name, *JOB, "--flatten")
    assert (flat["rows"], flat["mean"]) == (6, mean_bound(kernel.reshape(6, -1)))
    assert run_json(capsys, "evaluate", name, *JOB, "--no-flatten")["mean"] == mean_bound(kernel)


def test_a_convolution_in_memory_is_refused():
    square, line = torch.nn.Conv2d(4, 6, 3).weight, torch.nn.Conv1d(4, 6, 3).weight
    for source in square, square.detach().numpy(), [square, square], line:
        for job in tb.tune, tb.evaluate:
            with pytest.raises(ValueError, match=r"convolution.*flatten\(1\)"):
                job(tb.Gaussian(1.0), source, BALL)
    assert tb.evaluate(tb.Gaussian(1.0), square.flatten(1), BALL).rows == 6


def packed(dtype):
    return torch.arange(64, dtype=torch.uint8).view(dtype)[:, None]


SCALES, CODES = torch.rand(4, 1), torch.arange(64.0).view(4, 16) % 16


@pytest.mark.parametrize(
    "layer",
    [
        {"weight": packed(torch.bfloat16), "weight.absmax": SCALES},
        {"weight": packed(torch.float32).flatten(), "weight.quant_state.fp4": packed(torch.uint8)},
        {"W_q": packed(torch.float16), "scale": SCALES},
        {"qweight": packed(torch.float16), "scales": SCALES},
        {"weight": CODES, "weight_scale": SCALES},
        {"weight": (CODES - 8).half(), "scales": SCALES},
    ],
)
def test_codes_that_are_stored_as_floats_are_refused(layer):
    save_file({f"head.{name}": tensor for name, tensor in layer.items()}, "w.safetensors")
    for key in "head.*", f"head.{next(iter(layer))}":
        with pytest.raises(ValueError, match="is quantised"):
            open_weights("w.safetensors", key)


def test_real_weights_beside_a_scale_are_read():
    save_file({"head.weight": TENSOR, "head.weight_scale": SCALES}, "w.safetensors")
    assert_holds(open_weights("w.safetensors", "head.weight"), THETA)
