"""What `nn.tune` returns, and what it says of its own worth."""

import dataclasses
from typing import Any

from torchbounds import runs
from torchbounds.io.names import counted
from torchbounds.priors.network import NetworkPrior
from torchbounds.runs import worth
from torchbounds.runs.folder import Run
from torchbounds.runs.network_file import read_network_prior
from torchbounds.tuning.tune import Tuned


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class TunedNetwork(Tuned):
    """A `Tuned` whose `prior` is a `NetworkPrior`, and whose `rows` are checkpoints.

    Its `objective` is the mean bound on a left-out checkpoint, and `initial` is that of the closed
    form. For a network this is a criterion, and no guarantee.

    Attributes:
        explained: The share of a left-out checkpoint's squared move that the prior's mean and
            directions account for. It is 0 where the prior is plain weight decay.
        shrinkage: The prior's mean over the checkpoints' mean move.
        weight_decay: The objective of plain weight decay, with a scale for each tensor.
        verdict: What the prior is worth, in words.
        checkpoints: The names of those that were used.
        skipped: The name of each that was not, and why.
    """

    prior: NetworkPrior  # type: ignore[assignment]
    explained: float
    shrinkage: float
    weight_decay: float
    verdict: str
    checkpoints: tuple[str, ...] = dataclasses.field(repr=False)
    skipped: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(
        cls, prior: NetworkPrior, result: "runs.documents.NetworkResult", folder: Run | None
    ) -> "TunedNetwork":
        fields: dict[str, Any] = {"boundary": (), "assumptions": {}}
        for field in dataclasses.fields(cls):
            if field.name in type(result).model_fields:
                value = getattr(result, field.name)
                fields[field.name] = tuple(value) if isinstance(value, list) else value
        return cls(prior=prior, run=None if folder is None else folder.path, **fields)

    @classmethod
    def load(cls, folder: Run) -> "TunedNetwork":
        result = folder.result_of(runs.documents.NetworkResult)
        return cls.of(read_network_prior(folder.path), result, folder)

    def _lines(self) -> list[tuple[str, str]]:
        scales = sorted(self.prior.scales.values())
        return [
            ("Verdict", self.verdict),
            ("Prior", repr(self.prior)),
            ("  scales", f"from {scales[0]:.3g} to {scales[-1]:.3g}"),
            (
                "  mean",
                f"{self.shrinkage:.2f} of the mean move of {counted(self.rows, 'checkpoint')}",
            ),
            (
                "Criterion",
                f"{self.objective:,.1f} nats, and {self.weight_decay:,.1f} for weight decay",
            ),
            ("Search", self.message),
            ("Caution", worth.NETWORK_CAUTION),
            *(("Warning", warning) for warning in self.warnings),
        ]
