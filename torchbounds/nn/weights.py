"""Putting drawn weights in a module's parameters' places, and taking them out again."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.weight_norm import WeightNorm

from torchbounds.numerics.tensors import result_dtype

Place = tuple[str, str]
"""A submodule's name, and one of its attributes."""


def draw(mean: Tensor, width: Tensor) -> Tensor:
    noise = torch.randn(mean.shape, dtype=result_dtype(mean), device=mean.device)
    return torch.addcmul(mean, width, noise).to(mean.dtype)


def places(module: nn.Module) -> dict[str, tuple[Tensor, list[Place]]]:
    """Each parameter and then each buffer, by its first name, with every place that holds it."""
    found: dict[str, tuple[Tensor, list[Place]]] = {}
    for registry in "_parameters", "_buffers":
        names: dict[int, str] = {}
        for path, part in module.named_modules():
            for attribute, tensor in getattr(part, registry).items():
                if tensor is not None:
                    name = names.setdefault(id(tensor), f"{path}.{attribute}".lstrip("."))
                    found.setdefault(name, (tensor, []))[1].append((path, attribute))
    return found


def submodule(module: nn.Module, path: str) -> nn.Module:
    return functools.reduce(getattr, path.split("."), module) if path else module


class Holding:
    """While this is entered, the module holds the given tensors in place of its parameters.

    `torch.func.functional_call` does that only for one call, and leaves a draw behind in a layer
    that has two names or that derives its weight in a hook.
    """

    def __init__(
        self, module: nn.Module, where: Sequence[Sequence[Place]], tensors: Sequence[Tensor]
    ) -> None:
        self._swaps: list[tuple[Any, str, Tensor]] = []
        self._deriving: list[nn.Module] = []
        self._undo: list[tuple[Any, str, Any]] = []
        for its_places, tensor in zip(where, tensors, strict=True):
            for path, attribute in its_places:
                owner = submodule(module, path)
                # DataParallel's replicas hold their weights as plain attributes.
                held = owner._parameters if attribute in owner._parameters else vars(owner)
                self._swaps.append((held, attribute, tensor))
                is_deriving = owner._forward_pre_hooks or isinstance(owner, nn.RNNBase)
                if is_deriving and owner not in self._deriving:
                    self._deriving.append(owner)

    def __enter__(self) -> None:
        for owner in self._deriving:
            held = vars(owner)
            self._undo += [(held, name, held[name]) for name in _derived_names(owner)]
        for held, attribute, tensor in self._swaps:
            self._undo.append((held, attribute, held[attribute]))
            held[attribute] = tensor

    def __exit__(self, *error: object) -> None:
        while self._undo:
            held, attribute, value = self._undo.pop()
            held[attribute] = value

    def derive_from_the_means(self) -> None:
        """Bring a pruned or normalised weight up to date, as a plain call would have."""
        for owner in self._deriving:
            for hook in owner._forward_pre_hooks.values():
                if isinstance(hook, BasePruningMethod | WeightNorm):
                    with torch.no_grad():
                        hook(owner, ())


def _derived_names(owner: nn.Module) -> list[str]:
    """The attributes that a call computes from the parameters: "weight", for "weight_orig"."""
    stems = [name.rpartition("_")[0] for name in owner._parameters.keys()]  # noqa: SIM118
    return [name for name in (*stems, "_flat_weights", "_flat_weight_refs") if name in vars(owner)]
