"""The network that a certificate is about: the one that was wrapped, with today's Q."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from torchbounds.nn import randomness
from torchbounds.nn.attributes import Changed, Rewinding, record
from torchbounds.nn.batches import Inputs
from torchbounds.nn.holdings import Contents, Values, reachable
from torchbounds.nn.modes import keeping_what_is_frozen, set_to_evaluate
from torchbounds.nn.stochastic import Stochastic
from torchbounds.nn.weights import Holding

_EARLIER_CALLS = 2


class AsWrapped:
    """The module in evaluation mode, with its plain attributes as they were when it was wrapped.

    Attributes:
        contents: Restores that state.
        today: Restores evaluation mode with today's attributes.
        changed: The names of the attributes in which the two differ.
    """

    def __init__(self, model: Stochastic, untouched: Contents) -> None:
        self._model = model
        rewinding = Rewinding(model.module, model._commitment.records)
        set_to_evaluate(model.module)
        self.contents = self.today = Contents(model.module)
        self.changed = rewinding.names
        if self.changed:
            untouched.restore()
            rewinding.apply()
            set_to_evaluate(model.module)
            self.contents, evaluated = Contents(model.module), record(model.module)
            # What only follows the mode is the same again now, and needs no comparison.
            self.today.restore()
            self.changed = Rewinding(model.module, evaluated).names
            self.contents.restore()

    def require_same(self, scores: Tensor, todays: Tensor) -> None:
        """Refuse if the attributes that have changed affect these scores."""
        if not _agree(scores, todays):
            raise Changed(*self.changed)

    def try_out(self, inputs: Inputs) -> None:
        """A few plain calls, so that a refusal comes before the work."""
        rows = [inputs[row : row + 1] for row in range(min(len(inputs), _EARLIER_CALLS))]
        first = self._last_scores(rows[:1], self.today)
        if self.changed:
            try:
                as_it_was = self._last_scores(rows[:1], self.contents)
            except Exception as error:  # The old attributes may not even fit.
                raise Changed(*self.changed) from error
            self.require_same(as_it_was, first)
        if not _agree(self._last_scores([*rows, rows[0]], self.today), first):
            raise ValueError(
                "the module carries something from one call to the next even in evaluation mode, "
                "so one example's result depends on others, and a certificate would be void"
            )

    def _last_scores(self, calls: Sequence[Inputs], contents: Contents) -> Tensor:
        """At the means, and with any randomness of the module's own held still."""
        contents.restore()
        model = self._model
        means = [mean.detach().clone() for mean in model._means()]  # `max_norm` writes to them.
        try:
            with Holding(model.module, model._places, means), randomness.set_aside(calls[0].device):
                for inputs in calls:
                    randomness.reset(inputs.device)
                    scores = inputs.scores(model.module, [x.clone() for x in inputs.tensors])
                return scores
        finally:
            self.contents.restore()


@contextlib.contextmanager
def as_wrapped(model: Stochastic) -> Iterator[AsWrapped]:
    """Afterwards the module is as it was before, whatever has been done to it or raised."""
    _require_examples_apart(model.module)
    rounded = model._commitment.require_kept(model.module, model.tunables)
    with contextlib.ExitStack() as undo:
        undo.enter_context(keeping_what_is_frozen(model.module))
        for tensor, original in rounded:
            undo.callback(setattr, tensor, "data", tensor.data)
            tensor.data = original
        untouched = Contents(model.module)
        values = Values((name, value) for name, value, _ in reachable(model.module))
        try:
            yield AsWrapped(model, untouched)
        finally:
            untouched.restore()
            written = values.restore()
    if written:
        raise ValueError(
            f"the module changes {written[0]} even in evaluation mode, so it learns from the "
            "examples, and a certificate would be void"
        )


def _agree(first: Tensor, second: Tensor) -> bool:
    """Up to the rounding by which a cache may differ from the same values computed afresh."""
    is_alike = first.shape == second.shape and first.dtype == second.dtype
    return is_alike and torch.allclose(first, second, rtol=1e-4, atol=1e-6, equal_nan=True)


def _require_examples_apart(module: nn.Module) -> None:
    for name, part in module.named_modules():
        if isinstance(part, _BatchNorm) and not part.track_running_stats:
            raise ValueError(
                f"{name} normalises by each batch's own statistics, so one example's result "
                "depends on others; use track_running_stats=True"
            )
