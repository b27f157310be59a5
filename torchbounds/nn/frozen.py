"""Reusing the results of frozen layers, when a module must be called once for every draw."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from torchbounds.nn import randomness
from torchbounds.nn.holdings import SCALARS


class FrozenLayers:
    """The largest submodules that have parameters, none of which is drawn.

    In an example's first call they note their results. In its later calls, the same arguments get
    the same result without any work, unless a draw has been put in a parameter's place.
    """

    def __init__(self, module: nn.Module, means: Sequence[Tensor]) -> None:
        self.layers = list(dict.fromkeys(_largest(module, {id(mean) for mean in means})))
        self._weights = {layer: list(layer.parameters()) for layer in self.layers}
        self._device = means[0].device
        self._noted: list[tuple[nn.Module, Any, Any]] = []

    def forget(self) -> None:
        self._noted = []

    @contextlib.contextmanager
    def reused(self, is_first: bool) -> Iterator[None]:
        """Around one call of the module."""
        own = [vars(layer).get("forward") for layer in self.layers]
        for layer in self.layers:
            way = self._note if is_first else self._recall
            vars(layer)["forward"] = functools.partial(way, layer, layer.forward)
        try:
            yield
        finally:
            for layer, forward in zip(self.layers, own, strict=True):
                vars(layer).pop("forward") if forward is None else vars(layer).update(
                    forward=forward
                )

    def _note(
        self, layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        given, generators = _copied((args, kwargs)), randomness.state(self._device)
        result = forward(*args, **kwargs)
        is_pure = _same(given, (args, kwargs)) and generators == randomness.state(self._device)
        is_pure = is_pure and self._holds_its_own(layer)
        if is_pure and all(isinstance(x, (Tensor, *SCALARS)) for x in tree_leaves(result)):
            self._noted.append((layer, given, _copied(result)))
        return result

    def _recall(
        self, layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        for owner, given, result in self._noted:
            if owner is layer and self._holds_its_own(layer) and _same(given, (args, kwargs)):
                return _copied(result)
        return forward(*args, **kwargs)

    def _holds_its_own(self, layer: nn.Module) -> bool:
        """Not so inside `Adapted`, or where a hypernetwork uses `functional_call`."""
        return list(map(id, layer.parameters())) == list(map(id, self._weights[layer]))


def _largest(module: nn.Module, drawn: set[int]) -> Iterator[nn.Module]:
    held = {id(parameter) for parameter in module.parameters()}
    if held & drawn or isinstance(module, nn.ModuleList | nn.ModuleDict):
        for child in module.children():
            yield from _largest(child, drawn)
    elif held:
        yield module


def _copied(values: Any) -> Any:
    return tree_map_only(Tensor, torch.clone, values)


def _same(first: Any, second: Any) -> bool:
    """Any object but a tensor or a scalar might have changed inside, so it is never the same."""
    (ones, layout), (others, other_layout) = tree_flatten(first), tree_flatten(second)
    return layout == other_layout and all(
        type(one) is type(other)
        and (
            torch.equal(one, other)
            if isinstance(one, Tensor)
            else isinstance(one, SCALARS) and one == other
        )
        for one, other in zip(ones, others, strict=True)
    )
