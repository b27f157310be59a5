"""What was settled when a network was wrapped, before it could learn from the certified rows."""

import hashlib
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from torchbounds.priors.base import Prior

_STEP = 2.0**-10  # of the grid that a `Tunable`'s unconstrained values are rounded to


class Commitment(nn.Module):
    """Fingerprints of the tensors that must not change, and where each `Tunable` started.

    They are buffers, so they travel in a `state_dict` with what they describe.
    """

    fingerprints: Tensor

    def __init__(self, fixed: Mapping[str, Tensor], tunables: nn.ModuleList) -> None:
        super().__init__()
        moving = {name: x for name, x in tunables.named_parameters() if x.requires_grad}
        self.moving = list(moving)
        for index, value in enumerate(moving.values()):
            self.register_buffer(f"start_{index}", value.detach().clone())
        self.names = list(every := self._every_fixed(fixed, tunables))
        device = next(iter(every.values()), torch.empty(0)).device
        self.register_buffer("fingerprints", _fingerprints(every.values()).to(device))

    def _every_fixed(self, fixed: Mapping[str, Tensor], tunables: nn.Module) -> dict[str, Tensor]:
        held = tunables.state_dict().items()
        return {
            **fixed,
            **{f"the prior's {name}": x for name, x in held if name not in self.moving},
        }

    def require_kept(self, fixed: Mapping[str, Tensor], tunables: nn.ModuleList) -> None:
        every = self._every_fixed(fixed, tunables)
        before = zip(self.names, self.fingerprints.tolist(), strict=True)
        now = zip(every, _fingerprints(every.values()).tolist(), strict=True)
        if changed := set(before) ^ set(now):
            raise ValueError(
                f"{min(changed)[0]} has changed since the network was wrapped, and no KL pays for "
                "that, so a certificate would be void; keep it fixed, or settle it on other rows "
                "before wrapping"
            )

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


def _fingerprints(tensors: Iterable[Tensor]) -> Tensor:
    """Floats count as float32, so that a model may move between that and float64."""

    def fingerprint(tensor: Tensor) -> int:
        plain = tensor.detach().cpu().to_dense()
        plain = plain.float() if plain.is_floating_point() else plain
        return int.from_bytes(hashlib.sha256(plain.contiguous().numpy().tobytes()).digest()[:7])

    return torch.tensor([fingerprint(x) for x in tensors], dtype=torch.int64, device="cpu")
