"""What was settled when a network was first wrapped, before it could learn from the certified rows.

Each submodule carries its own share of that in a mark, which stays with it through copies and in
other networks. A later wrapping takes the marks over, so it cannot launder what has been learned.
"""

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchbounds.nn import attributes
from torchbounds.nn.attributes import Changed
from torchbounds.nn.fingerprints import as_digits, fingerprint
from torchbounds.nn.holdings import MARK
from torchbounds.nn.weights import Place, places
from torchbounds.priors.base import Prior

_STEP = 2.0**-10  # of the grid that a `Tunable`'s unconstrained values are rounded to
_AVERAGING_ERROR = 1e-4  # relative: how far rounding takes a moving average of equal values
_OF_THE_PRIOR = "the prior's "


class Commitment(nn.Module):
    """Fingerprints of the tensors that must not change, and where each `Tunable` started.

    They are buffers, so they travel in a `state_dict` with what they describe. The plain attributes
    are in no `state_dict`, and neither is their record.
    """

    fingerprints: Tensor

    def __init__(self, module: nn.Module, tunables: nn.ModuleList, drawn: list[str]) -> None:
        super().__init__()
        self.drawn = drawn
        self.moving = [name for name, x in tunables.named_parameters() if x.requires_grad]
        for index, start in enumerate(origins(tunables, self.moving)):
            self.register_buffer(f"start_{index}", start)
        fixed = self._fixed(module, tunables)
        self.names = list(fixed)
        digits = [_first_fingerprint(tensor, marks) for tensor, marks in fixed.values()]
        device = module.get_parameter(drawn[0]).device
        self.register_buffer("fingerprints", torch.cat([as_digits([]), *digits]).to(device))
        self.records = attributes.record(module)
        for name, part in module.named_modules():
            self.records[name] = vars(part).get(MARK, {}).get("attributes", self.records[name])
        self._originals = _Originals({name: tensor for name, (tensor, _) in fixed.items()})

    def leave_marks(self, module: nn.Module, tunables: nn.ModuleList, drawn: list[Tensor]) -> None:
        """`drawn` are the origins. Marks share the buffers' memory, so they follow any update."""
        starts = [self.get_buffer(f"start_{index}") for index in range(len(self.moving))]
        digits = dict(zip(self.names, self.fingerprints, strict=True))
        for root, prefix, known in (
            (module, "", dict(zip(self.drawn, drawn, strict=True))),
            (tunables, _OF_THE_PRIOR, dict(zip(self.moving, starts, strict=True))),
        ):
            for name, part in root.named_modules():
                vars(part)[MARK] = {"origins": {}, "fingerprints": {}}
                if root is module and name in self.records:
                    vars(part)[MARK]["attributes"] = self.records[name]
            for name, (_, where) in places(root).items():
                for path, attribute in where:
                    mark = vars(root.get_submodule(path))[MARK]
                    if name in known:
                        mark["origins"][attribute] = known[name]
                    elif prefix + name in digits:
                        mark["fingerprints"][attribute] = digits[prefix + name]

    def require_kept(
        self, module: nn.Module, tunables: nn.ModuleList
    ) -> list[tuple[Tensor, Tensor]]:
        """Refuse if a registered tensor that is not drawn has changed.

        Returns each tensor that an average has only rounded, with its exact original.
        """
        fixed = {name: tensor for name, (tensor, _) in self._fixed(module, tunables).items()}
        changed, rounded = sorted(fixed.keys() ^ set(self.names)), []
        for name, digits in zip(self.names, self.fingerprints.cpu().round(), strict=True):
            if name not in fixed or _has_digits(tensor := fixed[name], digits):
                continue
            original = self._originals.get(name, tensor)
            if _has_digits(original, digits) and _is_rounding_of(tensor, original):
                rounded.append((tensor, original.detach().to(tensor)))
            else:
                changed.append(name)
        # Batch norm's count affects no score, and an average truncates it.
        if any(not name.endswith("num_batches_tracked") for name in changed):
            raise Changed(*changed)
        return rounded

    def priced(self, tunables: nn.ModuleList) -> tuple[dict[nn.Module, Prior], float]:
        """The nearest priors on a grid, and the nats that choosing them on the data costs.

        A value j steps from its start gets the share 3/(2 (2|j| + 1)(2|j| + 3)) of δ. Over all
        whole j these sum to 1, so the certificate holds for every point of the grid at once.
        """
        values: list[dict[str, Tensor]] = [{} for _ in tunables]
        price = 0.0
        for index, name in enumerate(self.moving):
            start = self.get_buffer(f"start_{index}")
            steps = ((tunables.get_parameter(name) - start) / _STEP).round()
            odd = 2 * steps.abs().cpu().double() + 1
            price += float((odd * (odd + 2) / 1.5).log().sum())
            which, _, own = name.partition(".")
            values[int(which)][own] = start + _STEP * steps
        pairs = zip(tunables, values, strict=True)
        return {part: torch.func.functional_call(part, own, ()) for part, own in pairs}, price

    def _fixed(
        self, module: nn.Module, tunables: nn.ModuleList
    ) -> dict[str, tuple[Tensor, list[tuple[Any, str]]]]:
        """Each registered tensor that no KL pays for, and the marks that may know it."""
        fixed = {}
        for root, prefix, paid in (module, "", self.drawn), (tunables, _OF_THE_PRIOR, self.moving):
            every = places(root)
            # The order is that of format 1: `state_dict`'s for the priors.
            order = every if root is module else [k for k in root.state_dict() if k in every]
            for name in order:
                if name not in paid:
                    fixed[prefix + name] = every[name][0], _marks(root, every[name][1])
        return fixed

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        stored = state_dict.get(key := f"{prefix}fingerprints")
        if stored is not None and stored.ndim == 1:  # Format 1 has the 7 bytes as one int64.
            state_dict[key] = as_digits([int(x).to_bytes(7) for x in stored]).to(stored.device)
        super()._load_from_state_dict(state_dict, prefix, *rest)


class _Originals(dict[str, Tensor]):
    """The fixed tensors of the model that was wrapped, which its copies can still see."""

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _Originals, ()


def mark_what_can_learn(module: nn.Module) -> list[str]:
    """Make today's trainable tensors and buffers the ones that a later wrapping starts from.

    Returns the names of the submodules that were marked, which are those that had no mark.
    """
    marked = []
    for name, part in module.named_modules():
        own = {k: x for k, x in (part._parameters | part._buffers).items() if x is not None}
        can_learn = any(x.requires_grad or key in part._buffers for key, x in own.items())
        if can_learn and MARK not in vars(part) and not any(x.is_meta for x in own.values()):
            starts = {key: x.detach().clone() for key, x in own.items() if x.requires_grad}
            digits = {k: as_digits([fingerprint(own[k])])[0] for k in own.keys() - starts.keys()}
            vars(part)[MARK] = {"origins": starts, "fingerprints": digits}
            marked.append(name)
    return marked


def forget(module: nn.Module) -> None:
    """Remove the marks of any earlier wrapping."""
    for part in module.modules():
        vars(part).pop(MARK, None)


def origins(module: nn.Module, names: list[str]) -> list[Tensor]:
    """A copy of each named parameter as it was when it was first wrapped, which may be now."""
    every, found = places(module), []
    for name in names:
        parameter, marks = every[name][0].detach(), _marks(module, every[name][1])
        known = [mark["origins"][key] for mark, key in marks if key in mark["origins"]]
        if known and known[0].shape == parameter.shape:
            found.append(known[0].to(parameter, copy=True))
        elif not marks or _has_digits(parameter, _first_fingerprint(parameter, marks)[0]):
            found.append(parameter.clone())
        else:
            raise Changed(name)
    return found


def _marks(root: nn.Module, where: list[Place]) -> list[tuple[Mapping[str, Any], str]]:
    owners = [(vars(root.get_submodule(path)), attribute) for path, attribute in where]
    return [(held[MARK], attribute) for held, attribute in owners if MARK in held]


def _first_fingerprint(tensor: Tensor, marks: list[tuple[Any, str]]) -> Tensor:
    """Its digits when it was first wrapped, of shape (1, 7)."""
    for mark, attribute in marks:
        if attribute in mark["fingerprints"]:
            return mark["fingerprints"][attribute].cpu().float().round()[None]
        if attribute in mark["origins"]:
            return as_digits([fingerprint(mark["origins"][attribute])])
    # A tensor that its owner did not have then matches nothing.
    return as_digits([bytes(7) if marks else fingerprint(tensor)])


def _has_digits(tensor: Tensor, digits: Tensor) -> bool:
    return list(fingerprint(tensor)[:7]) == digits.tolist()


def _is_rounding_of(tensor: Tensor, original: Tensor) -> bool:
    is_alike = tensor.is_floating_point() and tensor.shape == original.shape
    return is_alike and torch.allclose(tensor, original.to(tensor), _AVERAGING_ERROR, 0)
