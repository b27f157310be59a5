"""The network that a certificate is about: the one that was wrapped, with today's Q."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from torchbounds.nn import randomness
from torchbounds.nn.attributes import Changed, Rewinding
from torchbounds.nn.batches import Inputs
from torchbounds.nn.holdings import Contents, Values, reachable
from torchbounds.nn.modes import keeping_what_is_frozen, set_to_evaluate
from torchbounds.nn.room import ran_out
from torchbounds.nn.stochastic import Stochastic

_EARLIER_CALLS = 2


class AsWrapped:
    """The module in evaluation mode, with its plain attributes as they were when it was wrapped.

    Attributes:
        contents: Restores that state.
    """

    def __init__(self, model: Stochastic, untouched: Contents) -> None:
        self._module = model.module
        self._rewinding = Rewinding(model.module, model._commitment.records)
        set_to_evaluate(model.module)
        self.contents = self._today = Contents(model.module)
        if self._rewinding.names:
            untouched.restore()
            self._rewinding.apply()
            set_to_evaluate(model.module)
            self.contents = Contents(model.module)

    def require_no_memory(self, inputs: Inputs) -> None:
        """Refuse if calls on these examples affect the scores of a later call."""
        one = inputs[:1]
        self.require_same_scores(one, 1)
        fresh = self._scores(one, self.contents)
        earlier = [inputs[row : row + 1] for row in range(min(len(inputs), _EARLIER_CALLS))]
        if not _agree(self._scores(one, self.contents, earlier), fresh):
            raise ValueError(
                "the module carries something from one call to the next even in evaluation mode, "
                "so one example's result depends on others, and a certificate would be void"
            )

    def require_same_scores(self, inputs: Inputs, at_once: int) -> None:
        """Refuse if an attribute that has changed since the wrapping affects these examples."""
        start = 0
        while self._rewinding.names and start < len(inputs):
            try:
                self._compare(inputs[start : start + at_once])
                start += at_once
            except (RuntimeError, MemoryError) as error:
                if at_once == 1 or not ran_out(error):
                    raise
                at_once //= 2

    def _compare(self, inputs: Inputs) -> None:
        today = self._scores(inputs, self._today)
        try:
            then = self._scores(inputs, self.contents)
        except Exception as error:  # The old attributes may not even fit.
            if ran_out(error):
                raise
            raise Changed(*self._rewinding.names) from error
        if not _agree(then, today):
            raise Changed(*self._rewinding.names)

    def _scores(self, inputs: Inputs, contents: Contents, earlier: Sequence[Inputs] = ()) -> Tensor:
        """At the means, and with any randomness of the module's own held still."""
        contents.restore()
        try:
            with randomness.set_aside(inputs.device):
                for some in *earlier, inputs:
                    randomness.reset(inputs.device)
                    scores = some.scores(self._module, [x.clone() for x in some.tensors])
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
