"""Every way of keeping the same fine-tunes gives the same prior, and faulty ones are named."""

import argparse
import copy
import json
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import torchbounds as tb
from tests.finetunes.networks import assert_same_prior, finetunes, network, states

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def base():
    return network()


@pytest.fixture
def past(base):
    return states(finetunes(base, 6))


def renamed(state, prefix):
    return {prefix + name: tensor for name, tensor in state.items()}


def as_shards(state, folder, index=True):
    Path(folder).mkdir()
    homes = {name: f"model-0000{1 + at % 2}-of-00002.safetensors" for at, name in enumerate(state)}
    for file in set(homes.values()):
        save_file({k: x for k, x in state.items() if homes[k] == file}, f"{folder}/{file}")
    if index:
        Path(folder, "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))


def as_a_trainers_folder(state, folder):
    Path(folder).mkdir(parents=True)
    Path(folder, "settings.json").write_text("{}")
    save_file(state, f"{folder}/model.safetensors")
    torch.save({"state": {0: {"exp_avg": torch.ones(3)}}}, f"{folder}/optimizer.pt")


def with_an_optimizer(state, key):
    return {key: state, "optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}}, "epoch": 3} | {
        "args": argparse.Namespace(out=Path("out")),
        "accuracy": np.float64(0.5),
        "losses": np.ones(3),
    }


def transposed(state):
    return {name: x.T.contiguous().T if x.ndim == 2 else x for name, x in state.items()}


WRITERS = {
    "pt": lambda state, stem: torch.save(state, f"{stem}.pt"),
    "legacy": lambda x, stem: torch.save(x, f"{stem}.pth", _use_new_zipfile_serialization=False),
    "safetensors": lambda state, stem: save_file(state, f"{stem}.safetensors"),
    "float64": lambda x, stem: torch.save({k: v.double() for k, v in x.items()}, f"{stem}.pt"),
    "transposed": lambda state, stem: torch.save(transposed(state), f"{stem}.pt"),
    "DDP": lambda state, stem: torch.save(renamed(state, "module._orig_mod."), f"{stem}.pt"),
    "nested": lambda state, stem: torch.save(with_an_optimizer(state, "model"), f"{stem}.pt"),
    "lightning": lambda x, stem: torch.save(
        with_an_optimizer(renamed(x, "backbone."), "state_dict"), f"{stem}.ckpt"
    ),
    "shards": as_shards,
    "shards without an index": lambda state, stem: as_shards(state, stem, index=False),
    "trainer": as_a_trainers_folder,
    "an unknown suffix": lambda state, stem: torch.save(state, f"{stem}.model"),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_files_give_the_prior_of_the_state_dicts(base, past, write):
    Path("past").mkdir()
    Path("past/README.md").write_text("notes")
    for at, state in enumerate(past):
        write(state, f"past/task{5 * at}")  # so that 10 must follow 5
    write(base.state_dict(), "base")
    [stored_base], expected = Path().glob("base*"), tb.nn.tune(base, past).prior
    for where in "past", "past/task*":
        assert_same_prior(tb.nn.tune(base, where, memory=20_000).prior, expected)
    prior = tb.nn.tune(stored_base, past).prior
    assert_same_prior(prior, expected)
    merged = tb.nn.Adapted(base, prior).merged()
    torch.testing.assert_close(merged[0].weight, base[0].weight + expected.mean["0.weight"])


def test_a_glob_of_shards_counts_each_set_once(base, past):
    for at, state in enumerate(past):
        as_shards(state, f"task{at}")
    assert_same_prior(tb.nn.tune(base, "task*/*").prior, tb.nn.tune(base, past).prior)
    Path("task2/model-00002-of-00002.safetensors").unlink()
    with pytest.raises(ValueError, match=r"task2.*missing"):
        tb.nn.tune(base, "task*")


@pytest.mark.parametrize(
    "rounded", ["checkpoints", "some", "base", "and widened again", "one widened again"]
)
def test_what_never_moved_stays_fixed_in_any_float_type(base, rounded):
    past, start = states(finetunes(base, frozen=["0.weight"])), base.state_dict()
    for state in past:
        state["1.running_mean"] += torch.randn(20)

    def cast(state, dtype):
        return {name: x.to(dtype) if x.is_floating_point() else x for name, x in state.items()}

    if rounded == "base":
        start = cast(start, torch.bfloat16)
    elif rounded == "one widened again":
        past[0] = cast(cast(past[0], torch.half), torch.float32)
    elif rounded == "some":
        past[:2] = cast(past[0], torch.half), cast(past[1], torch.bfloat16)
    else:
        past = [cast(state, torch.bfloat16) for state in past]
    if rounded == "and widened again":
        past = [cast(state, torch.float32) for state in past]
    prior = tb.nn.tune(start, past).prior
    assert list(prior.scales) == ["0.bias", "1.bias", "1.weight", "3.bias", "3.weight"]
    assert prior.vectors.shape[1] == 20 + 40 + 63
    assert not tb.nn.Adapted(base, prior).module[0].weight.requires_grad


def test_a_modules_buffers_are_not_weights(base):
    base.register_buffer("codebook", torch.randn(5))
    past = finetunes(base)
    for module in past:
        module.codebook += torch.randn(5)
    assert "codebook" not in tb.nn.tune(base.state_dict(), past).prior.scales
    prior = tb.nn.tune(base.state_dict(), states(past)).prior
    assert torch.equal(tb.nn.Adapted(base, prior).merged().codebook, base.codebook)


def test_a_layer_may_be_named_like_a_trainers_state():
    base = nn.ModuleDict({"opt": nn.Linear(9, 9), "scaler": nn.Linear(9, 9)})
    assert len(tb.nn.tune(base.state_dict(), states(finetunes(base))).prior.scales) == 4


def test_a_mask_of_infinities_is_fixed(base, past):
    mask = {"mask": torch.full((3, 3), -torch.inf).triu(1)}
    prior = tb.nn.tune(base.state_dict() | mask, [x | mask for x in past], run="run").prior
    assert_same_prior(prior, tb.nn.tune(base, past).prior)


@pytest.mark.parametrize("kept", ["by identity", "by value", "under one name"])
def test_tied_weights_count_once(kept):
    base = nn.Sequential(nn.Embedding(30, 8), nn.Linear(8, 30, bias=False))
    base[1].weight = base[0].weight
    start, past = base, finetunes(base)
    expected = tb.nn.tune(base[0], [module[0] for module in past]).prior
    if kept == "by value":
        start, *past = ({k: x.clone() for k, x in m.state_dict().items()} for m in [base, *past])
    elif kept == "under one name":
        past = [{f"{at % 2}.weight": module[0].weight} for at, module in enumerate(past)]
    prior = tb.nn.tune(start, past).prior
    assert_same_prior(prior, expected)
    merged = tb.nn.Adapted(base, prior).merged()
    assert merged[0].weight is merged[1].weight


def test_keys_choose_layers_and_leave_the_rest_trainable(base, past):
    prior = tb.nn.tune(base, past, key=["0", "1.bias"]).prior
    assert list(prior.scales) == ["0.bias", "0.weight", "1.bias"]
    trained = [k for k, x in tb.nn.Adapted(base, prior).named_parameters() if x.requires_grad]
    assert trained == ["shared", "residual", "module.1.weight", "module.3.weight", "module.3.bias"]


def test_a_head_of_another_shape_is_left_out(base, past):
    past[2] |= renamed(nn.Linear(20, 7).state_dict(), "3.")
    with pytest.warns(UserWarning, match=r"leaves out '3.bias', '3.weight'.*'checkpoint 2'"):
        tuned = tb.nn.tune(base, past)
    assert_same_prior(tuned.prior, tb.nn.tune(base, past, key=["0.*", "1.*"]).prior)


def test_a_head_that_the_base_lacks_is_left_out(base, past):
    whole = [renamed(state, "encoder.") | {"head.weight": torch.randn(2, 3)} for state in past]
    with pytest.warns(UserWarning, match="leaves out 'head.weight', which the base does not"):
        assert_same_prior(tb.nn.tune(base, whole).prior, tb.nn.tune(base, past).prior)


def test_a_missing_key_is_named(base, past):
    del past[4]["0.bias"]
    with pytest.raises(ValueError, match=r"'0.bias' is missing from 'checkpoint 4'"):
        tb.nn.tune(base, past)
    with pytest.warns(UserWarning, match="no checkpoint has '0.bias'"):
        prior = tb.nn.tune(base, [{k: x[k] for k in past[4]} for x in past]).prior
    assert [tensor.names for tensor in prior.fixed] == [("0.bias",)]


def changed(state, change):
    return {name: change(x) if x.is_floating_point() else x for name, x in state.items()}


FAULTS = {
    "NaN or infinite values in '3.bias'": lambda _, x: x | {"3.bias": x["3.bias"] * torch.nan},
    "infinite values in '0.bias'": lambda _, x: x | {"0.bias": x["0.bias"] / 0},
    "a duplicate of good 1": lambda _, x: copy.deepcopy(x),
    "duplicate of good 1": lambda _, x: changed(x, torch.Tensor.bfloat16),
    "is a duplicate of good 1": lambda _, x: changed(x, lambda w: w.half().float()),
    "match the base's in two ways": lambda *_: nn.Conv2d(1, 1, 1).state_dict(),
    "keeps nothing of this one": lambda *_: network(classes=5).state_dict(),
    "the base itself": lambda base, _: base.state_dict(),
    "came from another base": lambda *_: network().state_dict(),
    "times as far as most": lambda _, x: changed(x, lambda w: w + torch.randn_like(w)),
    "another architecture": lambda _, x: changed(x, lambda w: w[:2]),
    "none of the base's tensors": lambda *_: {"other": torch.ones(3)},
}


@pytest.mark.parametrize("why", FAULTS)
def test_a_faulty_checkpoint_is_named_and_never_averaged_in(base, past, why):
    good = [(f"good {at}", state) for at, state in enumerate(past)]
    named = dict([*good[:3], ("odd", FAULTS[why](base, past[1])), *good[3:]])
    with pytest.warns(UserWarning, match=f"odd is left out.*{why}"):
        tuned = tb.nn.tune(base, named)
    assert ([name for name, _ in tuned.skipped], tuned.rows) == (["odd"], 6)
    assert_same_prior(tuned.prior, tb.nn.tune(base, past).prior)


def test_the_base_is_judged_by_all_its_matrices_whatever_the_key(base, past):
    with pytest.warns(UserWarning, match="checkpoint 6 is left out, since it came from another"):
        tb.nn.tune(base, [*past, network()], key="1")
    with pytest.raises(ValueError, match="came from another base"):
        tb.nn.tune(network(), past, key="1")
    new_heads = [state | renamed(nn.Linear(20, 3).state_dict(), "3.") for state in past]
    assert tb.nn.tune(base, new_heads, key="3").rows == 6


def test_no_task_in_a_folder_is_passed_over(base, past):
    for at, state in enumerate(past):
        as_a_trainers_folder(state, f"past/task{at}" + "/checkpoint-500" * (at % 2))
    tb.nn.tune(base, past, run="past/run")
    assert_same_prior(tb.nn.tune(base, "past").prior, tb.load_prior("past/run"))
    save_file(base.state_dict(), "past/model.safetensors")
    with pytest.warns(UserWarning, match="is the base itself"):
        assert tb.nn.tune(base, "past").rows == 6
    Path("past/model.safetensors").unlink()
    Path("past/task7.pkl").write_bytes(b"\x80\x04N.")
    with pytest.raises(ValueError, match=r"task7\.pkl holds pickled"):
        tb.nn.tune(base, "past")
    Path("past/task7.pkl").unlink()
    as_a_trainers_folder(past[0], "past/task1/checkpoint-900")
    with pytest.raises(ValueError, match="task1 should hold one task's network"):
        tb.nn.tune(base, "past")


@pytest.mark.parametrize("names", [("backbone", "semantic_head"), ("model", "head")])
def test_a_file_may_hold_several_parts(names):
    base = nn.ModuleDict({name: nn.Linear(9, 9) for name in names})
    start, *past = ({k: x.state_dict() for k, x in m.items()} for m in [base, *finetunes(base)])
    assert set(tb.nn.tune(start, past).prior.scales) == set(base.state_dict())


class Runs:
    def __reduce__(self):
        return np.save, ("ran.npy", 1)


def test_a_pickles_objects_are_never_run(base, past):
    torch.save({"state_dict": base.state_dict(), "hook": Runs()}, "base.pt")
    assert tb.nn.tune("base.pt", past).rows == 6
    assert not Path("ran.npy").exists()
    torch.save(base, "whole.pt")
    with pytest.raises(ValueError, match="Python objects, which are never loaded"):
        tb.nn.tune("whole.pt", past)


def test_tensors_that_a_library_renames(base):
    for weight in base.parameters():
        weight.data.normal_()
    past = finetunes(base)
    saved = [
        {
            k.replace("0.", "first.").replace("1.", "norm."): x
            for k, x in module.state_dict().items()
        }
        for module in [base, *past]
    ]
    with pytest.raises(ValueError, match="all as saved files, or all as loaded modules"):
        tb.nn.tune(base, saved[1:])
    priors = tb.nn.tune(saved[0], saved[1:]).prior, tb.nn.tune(base, past).prior
    torch.testing.assert_close(*(tb.nn.Adapted(base, x).merged().state_dict() for x in priors))


def test_moves_far_larger_than_the_base_are_no_sign_of_another(base):
    with warnings.catch_warnings(action="ignore"):
        assert tb.nn.tune(base, finetunes(base, 30, noise=3, shared=3)).rows == 30


def test_what_cannot_make_a_prior_is_refused(base, past):
    codes = {"0.weight": torch.ones(20, 12, dtype=torch.int8), "0.weight_scale": torch.ones(20)}
    for start, given, message in [
        (network(), past, "came from another base"),
        (base, past[:1], "at least 2 checkpoints; got 1"),
        (base, [past[0], past[0]], "checkpoint 1 is a duplicate of checkpoint 0"),
        (base, past[0], "got one state dict"),
        (base, base, "got one module"),
        (base, [*past, 3], "checkpoint 6 must be a module"),
        (base, [*past, past[0] | codes], "is quantised"),
        (base.state_dict() | {"3.bias": torch.full([3], torch.nan)}, past, "3.bias. has NaN"),
        (copy.deepcopy(base).to("meta"), past, "holds no values"),
        (base, ".", "has no .pt or .safetensors file"),
    ]:
        with pytest.raises(ValueError, match=message):
            tb.nn.tune(start, given)


def adapter(folder, factors, **config):
    Path(folder).mkdir()
    save_file(renamed(factors, "base_model.model."), f"{folder}/adapter_model.safetensors")
    config = {"peft_type": "LORA", "lora_alpha": 8, "base_model_name_or_path": "org/base"} | config
    Path(folder, "adapter_config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("config", "scales"),
    [
        ({}, (4, 4)),
        ({"use_rslora": True, "fan_in_fan_out": True}, (8 / 2**0.5,) * 2),
        ({"alpha_pattern": {"conv": 1}}, (4, 0.5)),
    ],
)
def test_adapters_count_as_their_products(config, scales):
    layers = {"table": nn.Embedding(9, 5), "conv": nn.Conv2d(3, 4, 2), "square": nn.Linear(6, 6)}
    base, merged = nn.ModuleDict(layers | {"head": nn.Linear(6, 2)}), []
    shapes = {"table": [(5, 2), (2, 9)], "conv": [(4, 2), (2, 12)], "square": [(6, 2), (2, 6)]}
    common = {name: [torch.randn(shape) for shape in pair] for name, pair in shapes.items()}
    for at in range(5):
        state, factors = copy.deepcopy(base.state_dict()), {}
        for name, pair in common.items():
            b, a = (0.1 * x + 0.02 * torch.randn_like(x) for x in pair)
            move = scales[name == "conv"] * b @ a
            is_turned = name == "table" or (name == "square" and "fan_in_fan_out" in config)
            weight = state[f"{name}.weight"]
            weight += (move.T if is_turned else move).reshape(weight.shape)
            mixing = torch.randn(2, 2) + 3 * torch.eye(2)  # which leaves the product as it is
            b, a = b @ mixing, mixing.inverse().contiguous() @ a
            b, a = (b[..., None, None], a.view(2, 3, 2, 2)) if name == "conv" else (b, a)
            key = "table.lora_embedding_{}" if name == "table" else name + ".lora_{}.weight"
            factors |= {key.format("A"): a, key.format("B"): b}
        state["head.weight"] += 0.1 * torch.randn(2, 6)
        adapter(f"task{at}", factors | {"head.weight": state["head.weight"]}, **config)
        merged.append(state)
    prior = tb.nn.tune(base, "task*", memory=2000).prior
    assert_same_prior(prior, tb.nn.tune(base, merged).prior, 1e-5)
    adapter("task9", factors, base_model_name_or_path="org/other")
    with pytest.warns(UserWarning, match="task9 is left out, since it adapts another base"):
        assert_same_prior(tb.nn.tune(base, "task*").prior, prior)


def test_each_adapted_matrix_keeps_its_own_layout():
    """GPT-2's are (inputs, outputs), but PEFT's one flag is that of the last layer."""
    shapes = {
        "attn.c_attn.weight": (4, 12),
        "attn.c_attn.bias": (12,),
        "attn.c_proj.weight": (4, 4),
    }
    shapes |= {"mha.in_proj_weight": (12, 4), "mha.out_proj.weight": (4, 4)}
    base, merged = {name: torch.randn(shape) for name, shape in shapes.items()}, []
    layers = {"attn.c_attn": 12, "attn.c_proj": 4, "mha": 12, "mha.base_layer.out_proj": 4}
    for at in range(4):
        state, factors = dict(base), {}
        for (layer, outputs), name in zip(
            layers.items(), [x for x in base if "bias" not in x], strict=True
        ):
            b, a = 1 + torch.rand(outputs, 8), torch.rand(8, 4)
            state[name] = base[name] + ((b @ a).T if "attn" in name else b @ a)
            factors |= {f"{layer}.lora_A.weight": a, f"{layer}.lora_B.weight": b}
        adapter(f"task{at}", factors, fan_in_fan_out=False)
        merged.append(state)
    assert_same_prior(tb.nn.tune(base, "task*").prior, tb.nn.tune(base, merged).prior, 1e-4)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"use_dora": True}, "use_dora=True"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"lora_alpha": None}, "no usable lora_alpha"),
    ],
)
def test_adapters_that_are_no_plain_product_are_refused(base, past, config, message):
    factors = {"0.lora_A.weight": torch.randn(2, 12), "0.lora_B.weight": torch.randn(20, 2)}
    adapter("odd", factors, **config)
    with pytest.raises(ValueError, match=message):
        tb.nn.tune(base, [*past, "odd"])
    with pytest.raises(ValueError, match="holds LoRA factors"):
        tb.nn.tune(base, [*past, past[0] | factors])
