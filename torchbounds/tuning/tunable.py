"""A prior's hyperparameters as unconstrained `nn.Parameter`s, for users' own training loops."""

from collections.abc import Iterable

from torch import Tensor, nn
from torch.distributions import transform_to

from torchbounds.io.names import did_you_mean
from torchbounds.priors.base import Prior
from torchbounds.priors.fields import Declaration


def moving_names(prior: Prior, freeze: str | Iterable[str]) -> list[str]:
    """The given hyperparameters that are not frozen. "components.0" freezes a whole component."""
    frozen = [freeze] if isinstance(freeze, str) else list(freeze)
    names = [name for name, _, _ in prior._hyperparameters()]

    def covers(entry: str, name: str) -> bool:
        return name == entry or name.startswith(f"{entry}.")

    for entry in frozen:
        if entry not in prior._declared and not any(covers(entry, name) for name in names):
            near = did_you_mean(entry, names)
            raise ValueError(
                f"cannot freeze {entry!r}: this {prior.family} prior has {', '.join(names)}.{near}"
            )
    return [name for name in names if not any(covers(entry, name) for entry in frozen)]


class Tunable(nn.Module):
    """Owns a copy of a prior's hyperparameters. Calling it returns the prior that they make.

    Each is stored unconstrained (a scale as its logarithm), so any optimiser keeps it valid.
    Those named in `freeze` are buffers.

    Example:
        >>> tunable = tb.Tunable(tb.Gaussian(2.0))
        >>> round(tunable().scale.item(), 4)
        2.0
        >>> round(next(tunable.parameters()).item(), 4)  # ln 2
        0.6931
    """

    def __init__(self, prior: Prior, freeze: str | Iterable[str] = ()) -> None:
        super().__init__()
        self._template = prior._map(lambda name, value, declared: value.detach().clone())
        self._moving = moving_names(prior, freeze)
        for name, value, declared in self._template._hyperparameters():
            if name in self._moving:
                free = transform_to(declared.constraint).inv(value)
                self.register_parameter(_attribute(name), nn.Parameter(free.clone()))
            else:
                self.register_buffer(_attribute(name), value)

    def forward(self) -> Prior:
        def current(name: str, _: Tensor, declared: Declaration) -> Tensor:
            stored = getattr(self, _attribute(name))
            # A copy, so that a prior does not change when the optimiser next steps.
            stored = stored.clone()
            return transform_to(declared.constraint)(stored) if name in self._moving else stored

        return self._template._map(current)


def _attribute(name: str) -> str:
    return "raw_" + name.replace(".", "_")
