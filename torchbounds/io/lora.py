"""PEFT's LoRA adapters, read as the moves that they add to the base.

Only the product B·A means anything: (B R, R⁻¹ A) is the same adapter for any R.
"""

import math
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchbounds.io.atomic import read_json
from torchbounds.io.rows import Rows

CONFIG = "adapter_config.json"
_FACTOR = re.compile(r"(.*)\.lora_(embedding_)?([AB])(?:\.(?!bias$)[^.]+)?(?:\.weight)?")
_PLAIN_STARTS = True, False, "gaussian", "eva", "orthogonal"  # Others change the base itself.
_NOT_A_PRODUCT = (
    "use_dora",
    "use_qalora",
    "lora_bias",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "alora_invocation_tokens",
)
_MERGE = "merge it into its base, as with merge_and_unload(), and save that model"


class Product(Rows):
    """scale × B·A, of which only the rows that are read are ever formed."""

    def __init__(self, b: Rows, a: Rows, scale: float, transposed: bool) -> None:
        shape = (a.shape[1], b.shape[0]) if transposed else (b.shape[0], *a.shape[1:])
        paths = [*a.paths, a.paths[0].with_name(CONFIG)]
        super().__init__(a.name, shape, torch.promote_types(a.dtype, torch.float32), paths)
        self.b, self.a, self.scale, self.transposed = b, a, scale, transposed

    def laid_out_as(self, base: dict[str, Rows], name: str) -> "Product":
        """For the base's tensor of this name. PEFT saves one `fan_in_fan_out` for all layers."""
        if len(self.shape) != 2 or "lora_embedding_" in self.name:
            return self
        if len(set(base[name].shape)) > 1:
            transposed = base[name].shape[0] != self.b.shape[0]
        else:
            transposed = self.transposed or _has_transposed_siblings(base, name)
        return Product(self.b, self.a, self.scale, transposed)

    def read(self, start: int, out: Tensor) -> None:
        b, a = (factor.whole().flatten(1).to(self.dtype) for factor in (self.b, self.a))
        left, right = (a.T, b.T) if self.transposed else (b, a)
        torch.mm(self.scale * left[start : start + len(out)], right, out=out.view(len(out), -1))


def _has_transposed_siblings(base: dict[str, Rows], name: str) -> bool:
    """Whether the biases show the matrices beside this to be (inputs, outputs), as GPT-2's are."""
    parent = name.rsplit(".", 2)[0] + "." if name.count(".") > 1 else ""
    answers = {
        bias.shape != matrix.shape[:1]
        for other, matrix in base.items()
        if other.startswith(parent) and len(matrix.shape) == len(set(matrix.shape)) == 2
        if (bias := base.get(other.removesuffix("weight") + "bias"))
    }
    return answers == {True}


def has_factors(tensors: dict[str, Rows]) -> bool:
    return any(map(_FACTOR.fullmatch, tensors))


def read_config(name: str, file: Path | None) -> dict[str, Any]:
    """The settings beside an adapter's file, if the adapter is a plain sum of products."""
    if file is None or not file.with_name(CONFIG).is_file():
        raise ValueError(
            f"{name} holds LoRA factors, whose scale is in an {CONFIG}; give the folder that "
            f"save_pretrained writes, or {_MERGE}"
        )
    config = read_json(file.with_name(CONFIG))
    unusual = [key for key in _NOT_A_PRODUCT if config.get(key)]
    if config.get("peft_type", "LORA") != "LORA":
        unusual.append("peft_type")
    if config.get("init_lora_weights", True) not in _PLAIN_STARTS:
        unusual.append("init_lora_weights")
    if unusual:
        setting = f"{unusual[0]}={config[unusual[0]]!r:.60}"
        raise ValueError(f"{name} has {setting}, so it does not just add B·A; {_MERGE}")
    return config


def as_moves(name: str, tensors: dict[str, Rows], config: dict[str, Any]) -> dict[str, Rows]:
    """By the base's names: a `Product` for each adapted layer, and whatever was saved whole."""
    whole: dict[str, Rows] = {}
    layers: dict[tuple[str, bool], dict[str, Rows]] = {}
    for key, tensor in tensors.items():
        key = key.removeprefix("base_model.model.").replace(".base_layer.", ".")
        if factor := _FACTOR.fullmatch(key):
            layers.setdefault((factor[1], bool(factor[2])), {})[factor[3]] = tensor
        else:
            whole[key] = tensor
    for (layer, is_embedding), factors in layers.items():
        a, b = factors.get("A"), factors.get("B")
        if not (a and b and len(a.shape) > 1 and math.prod(b.shape[1:]) == a.shape[0]):
            raise ValueError(f"{name} lacks a pair of factors A and B that fit, for {layer!r}")
        rank = a.shape[0]
        scale = _alpha(name, config, layer) / (
            math.sqrt(rank) if config.get("use_rslora") else rank
        )
        transposed = is_embedding or (len(a.shape) == 2 and bool(config.get("fan_in_fan_out")))
        is_attention = (f"{layer}.out_proj", False) in layers  # as nn.MultiheadAttention is
        whole[f"{layer}.{'in_proj_weight' if is_attention else 'weight'}"] = Product(
            b, a, scale, transposed
        )
    return whole


def _alpha(name: str, config: dict[str, Any], layer: str) -> float:
    try:
        for pattern, alpha in (config.get("alpha_pattern") or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", layer):
                return float(alpha)
        return float(config["lora_alpha"])
    except (KeyError, TypeError, ValueError, AttributeError, re.error) as error:
        raise ValueError(f"{name}: its {CONFIG} has no usable lora_alpha: {error!r}") from error
