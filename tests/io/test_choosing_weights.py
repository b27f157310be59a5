"""Of all that a checkpoint, a table or a frame holds, all the weights are read and no more."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import save_file

import torchbounds as tb
from tests.io.test_weights import FRAME, TENSOR, THETA, assert_holds
from torchbounds.cli import main
from torchbounds.io.weights import open_weights

DESIGN = tb.Design.ball(100, tb.Linear())
BOUNDS = (THETA**2).sum(1) / 8 + 5 / 2 * np.log1p(100 * 4 / 5)


def saved_model(save, suffix, indexed):
    """The heads are spread over two of three shards, and not in their natural order."""
    shards = [
        {"heads.1.weight": TENSOR[:4], "heads.10.weight": TENSOR[9:]},
        {"heads.2.weight": TENSOR[4:9]},
        {"body.weight": torch.ones(3, 3)},
    ]
    folder, homes = Path("model"), {}
    folder.mkdir()
    for at, shard in enumerate(shards, 1):
        name = f"model-0000{at}-of-00003.{suffix}"
        save({key: value.clone() for key, value in shard.items()}, folder / name)
        homes |= dict.fromkeys(shard, name)
    for other in "config.json", "merges.txt", "training_args.bin", "optimizer.pt":
        (folder / other).write_text("{}")
    if indexed:
        (folder / f"model.{suffix}.index.json").write_text(json.dumps({"weight_map": homes}))


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize(("save", "suffix"), [(save_file, "safetensors"), (torch.save, "bin")])
def test_a_sharded_checkpoint_is_one_checkpoint(save, suffix, indexed):
    saved_model(save, suffix, indexed)
    places = ["model"] + [f"model/model.{suffix}.index.json"] * indexed
    for place in *places, f"model/model-*.{suffix}":
        assert_holds(open_weights(place, "heads.*.weight"), THETA)
        assert open_weights(place, "body.weight").whole().tolist() == [[1, 1, 1]] * 3
        with pytest.raises(ValueError, match="holds 4 tensors; choose with --key"):
            open_weights(place)
    Path(f"model/model-00002-of-00003.{suffix}").unlink()
    for place in places:
        with pytest.raises(ValueError, match=r"missing.*model-00002-of-00003"):
            open_weights(place, "heads.*.weight")
    with pytest.raises(ValueError, match=r"1 of 3 shards missing.*00002-of"):
        open_weights(f"model/model-*.{suffix}", "heads.*.weight")


def test_shards_of_rows_must_each_hold_the_key():
    for at, keys in enumerate(["wb", "b"]):
        torch.save(dict.fromkeys(keys, TENSOR), f"{at}.pt")
    with pytest.raises(ValueError, match=r"1\.pt has no tensor 'w'"):
        open_weights("*.pt", "w")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("stems", "missing"),
    [
        (["part-08", "part-09", "part-11"], "part-10.npy"),
        (["w-0-of-3", "w-1-of-3"], "w-2-of-3.npy"),
        (["w-1-of-3", "w-2-of-3"], "w-3-of-3.npy"),
        (["part-1", "part-2", "part-4"], "part-3.npy"),
        (["part-2", "part-3", "part-4"], "part-1.npy"),
        (["Shard_0", "Shard_3"], "Shard_1.npy"),
        (["part-00000", "part-00001", "part-00009"], "part-00002.npy"),
        (["w1", "w2", "w4"], "w3.npy"),
        (["2019", "2020", "2022"], None),
        (["seed0", "seed1", "seed42"], None),
        (["w-0-of-2", "w-1-of-2", "v-1-of-1"], None),
        (["0", "100", "200"], None),
    ],
)
def test_a_gap_in_the_shards_numbers_is_named(stems, missing):
    for stem in stems:
        np.save(stem, THETA)
    if missing:
        for place in ".", "*.npy":
            with pytest.raises(ValueError, match=f"starting with {missing}"):
                open_weights(place)
        with pytest.warns(UserWarning, match=f"starting with {missing}"):
            assert open_weights([f"{x}.npy" for x in stems]).shape == (23 * len(stems), 5)
    else:
        assert open_weights("*.npy").shape == (69, 5)


SCALES = torch.ones(23, 1)


@pytest.mark.parametrize("save", [save_file, torch.save])
@pytest.mark.parametrize(
    "layer",
    [
        {"weight": TENSOR.to(torch.float8_e4m3fn), "weight_scale": SCALES},
        {"weight": TENSOR.to(torch.float8_e5m2), "weight_scale_inv": SCALES},
        {"weight": TENSOR.to(torch.int8), "SCB": SCALES},
        {"weight": TENSOR.to(torch.uint8), "weight.absmax": SCALES},
        {"qweight": TENSOR.int(), "qzeros": TENSOR.int(), "scales": SCALES},
    ],
)
def test_a_quantised_layers_scales_are_not_its_weights(layer, save):
    tensors = {f"head.{name}": tensor for name, tensor in layer.items()}
    save(tensors, "w.bin")
    for key in None, "head.*":
        with pytest.raises(ValueError, match=r"\[head\.q?weight\] is quantised"):
            open_weights("w.bin", key)
    save(tensors | {"norm.scale": TENSOR}, "w.bin")
    assert_holds(open_weights("w.bin", "norm.*"), THETA)


def test_integers_beside_a_scale_are_quantised_and_a_mask_is_not():
    np.savez("codes", w=THETA.astype("i1"), scale=np.ones(23))
    with pytest.raises(ValueError, match="is quantised, as int8"):
        open_weights("codes.npz")
    np.savez("masked", w=THETA, mask=np.ones((23, 5), "u1"))
    assert_holds(open_weights("masked.npz"), THETA)


@pytest.mark.parametrize("save", [save_file, torch.save])
@pytest.mark.parametrize("shape", [(23, 2, 3, 3), (23, 6, 3)])
def test_a_convolution_is_named_and_may_be_flattened(shape, save):
    expected = np.arange(23 * 18.0).reshape(23, 18)
    save({"stem.weight": torch.tensor(expected).view(shape)}, "w.bin")
    with pytest.raises(ValueError, match=r"--flatten.* 18 weights.*--no-flatten for vectors of 3"):
        open_weights("w.bin")
    assert open_weights("w.bin", flatten=False).shape == shape
    rows = open_weights("w.bin", flatten=True)
    assert_holds(rows, expected)
    mean = ((expected**2).sum(1) / 8 + 9 * np.log1p(100 * 4 / 18)).mean()
    assert float(tb.evaluate(tb.Gaussian(2.0), rows, DESIGN).mean) == pytest.approx(mean)


@pytest.mark.parametrize(
    "others",
    [
        {"lp__": -7.5, "accept_stat__": 0.9, "treedepth__": 3, "log_lik.1": -0.5},
        {".chain": 1, ".iteration": range(23), ".draw": range(23), "lprior": -2.5},
        {"iteration": range(23), "chain": 1, "lp": -7.5, "step_size": 0.1, "is_accept": 1.0},
        {"X.1": range(1, 24), "X": range(3, 49, 2)},
    ],
)
def test_a_samplers_columns_and_row_names_are_skipped_aloud(others):
    frame = pd.concat([pd.DataFrame(others, FRAME.index), FRAME], axis=1)
    head, *lines = frame.to_csv(index=False).splitlines()
    remarks = ["# Step size = 0.9", "# 0.5, 0.6, 0.7, 0.8, 0.9"]
    Path("w.csv").write_text("\n".join(["# seed = 1", head, *remarks, *lines, "#", "# 0.1 s\n"]))
    frame.to_parquet("w.parquet")
    for name in "w.csv", "w.parquet":
        rows = open_weights(name)
        assert_holds(rows, THETA)
        assert all(repr(column) in " ".join(rows.notes) for column in others)
    with pytest.warns(UserWarning, match="theta: skipped"):
        assert float(tb.evaluate(tb.Gaussian(2.0), frame, DESIGN).mean) == pytest.approx(
            BOUNDS.mean()
        )


def test_weights_may_share_a_name_with_a_diagnostic():
    FRAME.rename(columns={"a": "energy", "b": "step_size"}).to_csv("w.csv", index=False)
    assert_holds(open_weights("w.csv"), THETA)


def spark_vectors():
    def vector(at, row):
        if at % 3:
            return {"type": 1, "values": row.tolist()}
        return {"type": 0, "size": 5, "indices": [4, 0, 2], "values": row[[4, 0, 2]].tolist()}

    fields = {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32())}
    kind = pa.struct(fields | {"values": pa.list_(pa.float64())})
    expected = THETA.copy()
    expected[::3, [1, 3]] = 0
    return pa.array([vector(*x) for x in enumerate(THETA)], kind), expected


def tensors(expected):
    return pa.FixedShapeTensorArray.from_numpy_ndarray(expected), expected


CUBE = np.arange(23 * 24.0).reshape(23, 2, 3, 4)


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        spark_vectors(),
        tensors(THETA),
        tensors(CUBE[:, 0].copy()),
        tensors(CUBE.transpose(0, 1, 3, 2)),
    ],
)
def test_parquet_vectors_in_any_layout(column, expected):
    pq.write_table(pa.table({"loss": THETA[:, 0], "w": column}), "w.parquet", row_group_size=10)
    assert_holds(open_weights("w.parquet", flatten=False), expected)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ([{"a": 0.5, "b": 1.5}] * 23, "column 'w' holds struct"),
        ([str(row) for row in THETA], "column 'w'"),
        ([str(row) for row in THETA.tolist()], "column 'w'"),
        ([row.tobytes() for row in THETA], "column 'w' is stored as binary"),
        ([[101, 7592]] * 23, "may have weights in 'w', 'loss'"),
    ],
)
def test_another_column_never_stands_in_for_unread_vectors(column, message):
    frame = pd.DataFrame({"loss": THETA[:, 0], "w": column})
    frame.to_parquet("w.parquet")
    frame.to_csv("w.csv", index=False)
    for name in ["w.parquet"] + ["w.csv"] * isinstance(column[0], str):
        with pytest.raises(ValueError, match=message):
            open_weights(name)
        assert open_weights(name, "loss").shape == (23, 1)


def test_pandas_objects_are_weights_and_hyperparameters():
    frame = FRAME.set_axis(range(100, 123)).convert_dtypes()
    scale = pd.Series(2.0, index=list("abcde"))
    np.testing.assert_allclose(tb.regret_bound(tb.Gaussian(2.0), frame, DESIGN).value, BOUNDS)
    assert tb.Gaussian(scale).scale.tolist() == [2.0] * 5
    loc, turned = pd.Series(np.arange(5.0), scale.index), frame[9:].iloc[:, ::-1]
    prior = tb.Gaussian(2.0, loc=loc)
    mean = (BOUNDS + (((THETA - loc.to_numpy()) ** 2).sum(1) - (THETA**2).sum(1)) / 8).mean()
    rows = [row if at % 2 else row[::-1] for at, (_, row) in enumerate(FRAME.iterrows(), 1)]
    for source in frame, [frame[:9], turned], iter([frame[:9], turned]), rows, pd.Series([*THETA]):
        assert float(tb.evaluate(prior, source, DESIGN).mean) == pytest.approx(mean)
    with pytest.raises(ValueError, match="put them in one order"):
        tb.regret_bound(prior, rows, DESIGN)
    with pytest.raises(ValueError, match="column 'who', must hold real numbers"):
        tb.evaluate(prior, frame.assign(who="me"), DESIGN)


def test_masked_weights_are_refused():
    masked = np.ma.masked_equal(THETA, THETA[2, 3])
    for source in masked, [masked], iter([masked]):
        with pytest.raises(ValueError, match="is masked at index"):
            tb.evaluate(tb.Gaussian(2.0), source, DESIGN)
    unmasked = np.ma.array(THETA, mask=False)
    np.testing.assert_allclose(tb.regret_bound(tb.Gaussian(2.0), unmasked, DESIGN).value, BOUNDS)


@pytest.mark.parametrize("command", ["evaluate", "tune"])
def test_commands_flatten(command, capsys):
    torch.save({"conv.weight": TENSOR[:, None, :, None]}, "w.pt")
    with pytest.raises(SystemExit, match="0"):
        main([command, "w.pt", "--flatten", "--horizon", "100", "--likelihood", "linear"])
    assert "read 23 rows of 5 weights" in capsys.readouterr().err
