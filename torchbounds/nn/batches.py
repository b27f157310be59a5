"""A batch as users give it, as tensors to call the module with and a label for each row."""

import contextlib
import dataclasses
import hashlib
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from torchbounds.numerics.tensors import as_tensor

_LABEL_KEYS = ("labels", "label", "targets", "target", "y")
_WANTED = "data must be a pair (x, y), a dictionary with labels, or a DataLoader of either"


@dataclasses.dataclass(frozen=True)
class Inputs:
    """The module's arguments, in which every tensor has a row for each example."""

    tensors: list[Tensor]
    layouts: list[TreeSpec]  # of (args, kwargs), to be tried in turn

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return dataclasses.replace(self, tensors=[tensor[rows] for tensor in self.tensors])

    @property
    def device(self) -> torch.device:
        return self.tensors[0].device

    @property
    def size(self) -> int:
        """How many numbers one example has."""
        return sum(tensor.shape[1:].numel() for tensor in self.tensors)

    def like(self, weight: Tensor) -> Self:
        """On the weight's device, with floats in its precision."""
        cast = [x.to(weight.dtype) if x.is_floating_point() else x for x in self.tensors]
        return dataclasses.replace(self, tensors=[x.to(weight.device) for x in cast])

    def scores(self, module: nn.Module, tensors: Sequence[Tensor]) -> Tensor:
        """The module's scores for `tensors`, which stand in the places of these."""
        output = self._output(module, tensors)
        scores = getattr(output, "logits", output)
        if isinstance(scores, Mapping):
            scores = scores.get("logits")
        elif isinstance(scores, tuple | list) and len(scores) == 1:
            scores = scores[0]
        if not isinstance(scores, Tensor):
            raise ValueError(
                "the module must give a tensor of scores, or an output that has them as `logits`; "
                f"it gave a {type(output).__name__}"
            )
        return scores

    def _output(self, module: nn.Module, tensors: Sequence[Tensor]) -> Any:
        *guesses, (args, kwargs) = (tree_unflatten(tensors, layout) for layout in self.layouts)
        for guess, _ in guesses:
            with contextlib.suppress(TypeError, IndexError, AttributeError):
                return module(*guess)
        return module(*args, **kwargs)


def read(batch: Any, module: nn.Module) -> tuple[Inputs, Tensor]:
    """The inputs and the labels of (x, y), of (x₁, …, xₙ, y), or of a dictionary with labels."""
    x, y = _split(batch)
    if hasattr(x, "iloc") and hasattr(y, "iloc"):
        _require_one_order(x.index, y.index)
    is_spread = not isinstance(batch, Mapping) and len(batch) > 2
    calls = [tree_flatten(call) for call in _calls(_converted(x, "x", module), module, is_spread)]
    tensors = calls[0][0]
    labels = _tensor(y, "y")
    count = len(labels) if labels.ndim else -1
    shapes = [tuple(tensor.shape) for tensor in tensors]
    if {shape[:1] for shape in shapes} != {(count,)} or labels.shape[1:] not in ((), (1,)):
        raise ValueError(
            "y must hold one label for each row of x; got shapes "
            f"{', '.join(map(str, shapes))} and {tuple(labels.shape)}"
        )
    return Inputs(tensors, [layout for _, layout in calls]), labels.reshape(-1)


def row_fingerprints(inputs: Inputs, labels: Tensor) -> list[bytes]:
    """One for each row, equal where the inputs and the label are."""
    parts = [tensor.cpu() for tensor in (*inputs.tensors, labels)]
    wide = [part.float() if part.dtype == torch.bfloat16 else part for part in parts]
    arrays = [part.reshape(len(part), part.shape[1:].numel()).numpy(force=True) for part in wide]
    rows = (b"".join(part.tobytes() for part in row) for row in zip(*arrays, strict=True))
    return [hashlib.sha256(row).digest() for row in rows]


def count_rows(batch: Any) -> int | None:
    """How many labels it has, or None if it is not a batch."""
    try:
        return len(_split(batch)[1])
    except (TypeError, ValueError):
        return None


def _split(batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, list | tuple) and len(batch) > 1:
        return batch[0] if len(batch) == 2 else tuple(batch[:-1]), batch[-1]
    if not isinstance(batch, Mapping):
        raise ValueError(f"{_WANTED}; got {batch!r:.80}")
    keys = [key for key in _LABEL_KEYS if key in batch]
    if len(keys) != 1:
        raise ValueError(
            f"a dictionary must have its labels under just one of {', '.join(_LABEL_KEYS)}; "
            f"got the keys {list(batch)!r:.200}"
        )
    return {key: value for key, value in batch.items() if key != keys[0]}, batch[keys[0]]


def _require_one_order(rows: Any, labels: Any) -> None:
    if not rows.equals(labels) and set(rows) == set(labels):
        raise ValueError(
            "x and y have the same index in different orders; align them with y.loc[x.index], or "
            "pass y.to_numpy() to pair them by position"
        )


def _converted(x: Any, name: str, module: nn.Module) -> Any:
    """Tensors, in the dictionaries and tuples that they came in."""
    if isinstance(x, Mapping):
        given = {key: value for key, value in x.items() if value is not None}
        return {key: _converted(value, str(key), module) for key, value in given.items()}
    if isinstance(x, list | tuple) and x and all(isinstance(p, Tensor) and p.ndim for p in x):
        return tuple(part.detach() for part in x)
    tensor = _tensor(x, name)
    # A frame's whole numbers are measurements, unless the module has a table to look them up in.
    tables = (isinstance(part, nn.Embedding | nn.EmbeddingBag) for part in module.modules())
    return tensor.double() if hasattr(x, "iloc") and not any(tables) else tensor


def _tensor(value: Any, name: str) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach().to_dense()
    try:
        return torch.from_numpy(np.require(value, requirements=["C", "W", "E"]))
    except (TypeError, ValueError):  # mixed or nullable columns, or no numbers at all
        return as_tensor(value, name)


def _calls(x: Any, module: nn.Module, is_spread: bool) -> list[tuple[Any, dict[str, Any]]]:
    """The (args, kwargs) to try. A dictionary or a tuple is spread, if `forward` takes it so."""
    if isinstance(x, Tensor) or isinstance(module, torch.jit.ScriptModule):
        return [((x,), {})] if isinstance(x, Tensor) else [_spread(x)]
    signature, (args, kwargs) = inspect.signature(module.forward), _spread(x)
    if _takes(signature, args, kwargs):
        return [(args, kwargs)]
    if is_spread or signature.parameters.keys() & kwargs.keys() or not _takes(signature, (x,), {}):
        given = ", ".join(map(str, kwargs)) or f"{len(args)} inputs before the labels"
        raise ValueError(f"the module takes {', '.join(signature.parameters):.200}; got {given}")
    # {"image": …} may be meant for a module that takes the dictionary, or just the image.
    return [((x,), {}), *([(tuple(kwargs.values()), {})] if len(kwargs) == 1 else [])]


def _spread(x: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return ((), x) if isinstance(x, dict) else (x, {})


def _takes(signature: inspect.Signature, args: Any, kwargs: dict[str, Any]) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True
