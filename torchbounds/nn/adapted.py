"""Any module, trained in the coordinates of a prior from past fine-tunes."""

import copy
import math
import struct
import warnings
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from torchbounds.io.names import listed
from torchbounds.io.state_dicts import plain_name
from torchbounds.nn import commitment, prefixes, recomputing
from torchbounds.nn.holdings import MARK
from torchbounds.nn.weights import Holding, places, submodule
from torchbounds.numerics.tensors import result_dtype
from torchbounds.priors.network import BaseTensor, NetworkPrior


class Adapted(nn.Module):
    """The module at base + μ + scale × (F z + s ε), where the prior makes z and ε unit normal.

    Train it on the summed loss plus `penalty()`, and the optimum is the posterior's mode. Since
    z and ε have no units, one learning rate serves every layer.

    Args:
        module: It holds the base's weights. It is copied, and so never changed. A tensor that
            the prior does not cover, such as a new head, is trained as usual and has no penalty.
        prior: From `nn.tune` or `load_prior`. Its μ, F and s are in no `state_dict`.
        scale: Widens or narrows the prior about its mean.

    Attributes:
        shared: z, of shape (rank,).
        residual: ε, of shape (N,).

    Example:
        >>> base = torch.nn.Linear(20, 3)
        >>> past = [{k: x + 1 + 0.1 * torch.randn_like(x) for k, x in base.state_dict().items()}
        ...         for _ in range(10)]
        >>> model = tb.nn.Adapted(base, tb.nn.tune(base, past).prior)
        >>> model.penalty().item(), round((model.merged().weight - base.weight).mean().item(), 1)
        (0.0, 1.0)
    """

    module: nn.Module

    def __init__(self, module: nn.Module, prior: NetworkPrior, scale: float = 1.0) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise ValueError(f"module must be a torch.nn.Module; got {module!r:.80}")
        if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
            raise ValueError("module must not be TorchScript, whose weights cannot be replaced")
        if not isinstance(prior, NetworkPrior):
            raise ValueError(f"prior must be the .prior of nn.tune's result; got {prior!r:.80}")
        if not (isinstance(scale, int | float | np.floating) and 0 <= scale < math.inf):
            raise ValueError(f"scale must be a number that is 0 or more; got {scale!r:.80}")
        covered = _covered(module, prior)
        self.module, self.training, self._scale = _copied(module), module.training, float(scale)
        every = places(self.module)
        self._was_trainable = [name for name in covered if every[name][0].requires_grad]
        for name in covered:
            every[name][0].requires_grad_(False)
        moving = {name: index for name, index in covered.items() if index < len(prior.moving)}
        self._places, self._indices = [every[name][1] for name in moving], list(moving.values())
        self._sizes = [tensor.size for tensor in prior.moving]
        # A move is one dense vector, which cannot take a sparse gradient.
        owners = {path for where in self._places for path, _ in where}
        self._was_sparse = [x for x in owners if _is_sparse(submodule(self.module, x))]
        for path in self._was_sparse:
            vars(submodule(self.module, path))["sparse"] = False
        first = self._bases()[0]
        like: dict[str, Any] = {"device": first.device, "dtype": result_dtype(first)}
        self.shared = nn.Parameter(torch.zeros(prior.rank, **like), requires_grad=prior.rank > 0)
        self.residual = nn.Parameter(torch.zeros(sum(self._sizes), **like))
        # These are not buffers, which DistributedDataParallel would send out at every step.
        self._vectors = prior.vectors.to(**like)
        self._scales = torch.cat(
            [torch.full([tensor.size], scale * tensor.scale, **like) for tensor in prior.moving]
        )
        scales = math.fsum(prior.scales.values())
        self._signature = struct.pack("<Qff", prior.checksum, scales, scale)
        # A certificate's prior must be centred here, even if it is asked for after training.
        self._marked = commitment.mark_what_can_learn(self.module)
        commitment.mark_what_can_learn(self)

    @property
    def scale(self) -> float:
        return self._scale

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        weights = self._weights()
        holding = Holding(self.module, self._places, weights)
        with holding:
            output = self.module(*args, **kwargs)
        holding.derive_from_the_means()
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            recomputing.keep_the_draw(self.module, self._places, self._bases, weights, output)
        return output

    def penalty(self) -> Tensor:
        """(‖z‖² + ‖ε‖²)/2, in nats. Add it to the sum of the rows' losses, not to their mean."""
        z, noise = (x.to(result_dtype(x)) for x in (self.shared, self.residual))
        return (z.square().sum() + noise.square().sum()) / 2

    @torch.no_grad()
    def merged(self) -> nn.Module:
        """A plain copy of the module, with the present weights."""
        module = _copied(self.module)
        for (path, name), weight in zip((x[0] for x in self._places), self._weights(), strict=True):
            getattr(submodule(module, path), name).copy_(weight)
        for name in self._was_trainable:
            module.get_parameter(name).requires_grad_(True)
        for path in self._was_sparse:
            vars(submodule(module, path))["sparse"] = True
        for path in self._marked:
            vars(submodule(module, path)).pop(MARK, None)
        Holding(module, self._places, self._bases()).derive_from_the_means()
        return module

    def _bases(self) -> list[Tensor]:
        held = [getattr(submodule(self.module, path), name) for (path, name), *_ in self._places]
        return [recomputing.mean_behind(weight) for weight in held]

    def _weights(self) -> list[Tensor]:
        # Autocast would round the move, and the weights are the one thing that it keeps exact.
        with torch.autocast(self._vectors.device.type, enabled=False):
            shared = torch.addmv(self._vectors[0], self._vectors[1:].T, self._scale * self.shared)
            moves = torch.addcmul(shared, self._scales, self.residual).split(self._sizes)
        return [
            (base + moves[index].view(base.shape).to(base.device)).to(base.dtype)
            for base, index in zip(self._bases(), self._indices, strict=True)
        ]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._vectors, self._scales = fn(self._vectors), fn(self._scales)
        return super()._apply(fn, recurse)

    def get_extra_state(self) -> Tensor:
        return torch.tensor(list(self._signature), dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        if state.tolist() != list(self._signature):
            raise ValueError(
                "this state dict was saved under another prior or another scale, where its "
                "coordinates mean other weights"
            )


def _covered(module: nn.Module, prior: NetworkPrior) -> dict[str, int]:
    """By a parameter's first name, its place among the prior's moving and then fixed tensors."""
    parameters = dict(module.named_parameters(remove_duplicate=False))
    first_names = {id(parameter): name for name, parameter in module.named_parameters()}
    held = {plain_name(name): x for name, x in [*parameters.items(), *module.named_buffers()]}
    tensors = *prior.moving, *prior.fixed
    try:
        own_name = prefixes.matched([name for x in tensors for name in x.names], held)
    except prefixes.Ambiguous as error:
        raise ValueError(f"the module has {error}") from None
    unnamed = [held[name] for name in held.keys() - own_name.values()]
    covered: dict[str, int] = {}
    absent = []
    for index, tensor in enumerate(tensors):
        alike = [held[own_name[name]] for name in tensor.names if name in own_name]
        alike = [x for x in alike if x.shape == tensor.shape]
        if not own_name.keys() & tensor.names:
            alike = _by_value(tensor, unnamed)
        if not alike and tensor.scale:
            absent.append(tensor.names[0])
        for parameter in (x for x in alike if id(x) in first_names):
            if not (parameter.is_meta or tensor.is_held_by(parameter)):
                raise ValueError(
                    f"the module's {first_names[id(parameter)]!r} does not hold the weights of the "
                    "base that this prior was tuned for; load the base, and not a fine-tune of it"
                )
            covered.setdefault(first_names[id(parameter)], index)
    if 2 * len(absent) > len(prior.moving) or min(covered.values(), default=len(tensors)) >= len(
        prior.moving
    ):
        raise ValueError(
            "this prior is for another network: the module has no parameter of the name and "
            f"shape of {listed(absent or list(prior.scales))}. If a library renames tensors as it "
            "loads them, tune on the loaded modules"
        )
    if absent:
        warnings.warn(
            f"the module has no tensor of the name and shape of {listed(absent)}, so the prior "
            "says nothing of whatever is in their place",
            stacklevel=3,
        )
    return covered


def _by_value(tensor: BaseTensor, candidates: list[Tensor]) -> list[Tensor]:
    """The one that has the base's values, as transformers renames some tensors in its files."""
    alike = (x for x in candidates if x.shape == tensor.shape and not x.is_meta)
    same = list({id(x): x for x in alike if tensor.is_held_by(x)}.values())
    return same if len(same) == 1 and len(set(tensor.sample)) > 1 else []


def _is_sparse(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse


def _copied(module: nn.Module) -> nn.Module:
    """`deepcopy` alone refuses a weight that pruning or normalising has derived."""
    attributes = (value for part in module.modules() for value in vars(part).values())
    derived = [x for x in attributes if isinstance(x, Tensor) and not x.is_leaf]
    return copy.deepcopy(module, {id(x): x.detach().clone() for x in derived})
