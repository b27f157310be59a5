"""A network's scores when every example has draws of the weights to itself."""

import enum
import warnings
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torchbounds.nn import randomness
from torchbounds.nn.as_wrapped import AsWrapped
from torchbounds.nn.attributes import Changed
from torchbounds.nn.batches import Inputs
from torchbounds.nn.frozen import FrozenLayers
from torchbounds.nn.holdings import Contents
from torchbounds.nn.lanes import Diverged, Lanes, MustBeDrawn, in_lanes
from torchbounds.nn.room import Room, ran_out
from torchbounds.nn.stochastic import Stochastic
from torchbounds.nn.weights import Holding, draw
from torchbounds.numerics.tensors import result_dtype

_LOOPED_DRAWS = 2**10  # the most whose scores are held at once


class Way(enum.IntEnum):
    """What one call of the module covers, from the fastest way to the most general."""

    MANY_EXAMPLES = 0
    ONE_EXAMPLE = 1
    ONE_DRAW = 2


class Draws:
    """Takes the fastest way that the module allows, in calls that fit in memory.

    A call that fails is made again with new draws. That biases nothing, since whether it fails
    depends on the examples and the code: `vmap` refuses any look at a drawn value.
    """

    def __init__(self, model: Stochastic, network: AsWrapped) -> None:
        self._module, self._places, self._network = model.module, model._places, network
        self._moments = [(mean.detach(), width.detach()) for mean, width in model._moments()]
        # In half precision a draw's rounding matters, so the outputs are not Gaussian.
        self._shortcuts = {
            index: (mean, width.square())
            for index, (mean, width) in enumerate(self._moments)
            if mean.ndim == 2 and mean.dtype == result_dtype(mean)
        }
        self._way, self._room = Way.MANY_EXAMPLES, Room(self._moments[0][0].device)
        self._means = {id(mean) for mean in model._means()}
        self._frozen = FrozenLayers(model.module, model._means())
        self._around_frozen = Contents(model.module, without=self._frozen.layers)
        self._has_tried_one = False

    def scores(self, inputs: Inputs, passes: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Pairs of some rows' numbers and their scores, of shape (rows, draws, classes).

        In all, each row gets `passes` draws.
        """
        numbers = torch.arange(len(inputs), device=inputs.device)
        if not self._has_tried_one:
            self._try_one(inputs)
        yield from self._cover(inputs, numbers, passes)

    def _examples_at_once(self, inputs: Inputs, passes: int) -> int:
        if self._way is not Way.MANY_EXAMPLES:
            return 1
        return max(1, self._room.pairs(inputs.size) // passes)

    def _try_one(self, inputs: Inputs) -> None:
        """A trial, which does not count. NaN may mean that TorchScript has used a blank."""
        self._has_tried_one = True
        self._network.try_out(inputs)
        [(_, scores)] = self._cover(inputs, torch.arange(1, device=inputs.device), 1)
        if scores.isnan().any():
            self._shortcuts = {}

    def _cover(
        self, inputs: Inputs, numbers: Tensor, passes: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        waiting = [(numbers, passes)]
        while waiting:
            rows, needed = waiting.pop()
            examples = self._examples_at_once(inputs, needed)
            if len(rows) > examples:
                waiting += [(rows[examples:], needed), (rows[:examples], needed)]
                continue
            most = _LOOPED_DRAWS if self._way is Way.ONE_DRAW else self._room.pairs(inputs.size)
            draws = min(needed, most)
            try:
                scores = self._call(inputs[rows], draws)
            except Diverged as split:
                waiting += [(rows[group], needed) for group in split.groups]
            except (Exception, MustBeDrawn) as error:
                if not self._adapt(error, len(rows), draws):
                    raise
                waiting.append((rows, needed))
            else:
                yield rows, scores
                waiting += [(rows, needed - draws)] if draws < needed else []

    def _adapt(self, error: BaseException, examples: int, draws: int) -> bool:
        """Change the way so as to avoid this error. If the fault is the module's, none does."""
        if self._way is Way.ONE_DRAW or isinstance(error, Changed):
            return False
        if isinstance(error, MustBeDrawn):
            self._shortcuts = {k: v for k, v in self._shortcuts.items() if k not in error.args}
        elif ran_out(error):
            self._room.halve(examples * draws)
            return examples * draws > 1
        else:
            self._way = Way.ONE_EXAMPLE if examples > 1 else Way.ONE_DRAW
        return True

    def _call(self, inputs: Inputs, draws: int) -> Tensor:
        """If any attribute has changed, today's module must agree under the same draws."""
        if not self._network.changed:
            return self._scores_with(self._network.contents, inputs, draws)
        compared = 1 if self._way is Way.ONE_DRAW else draws
        with randomness.set_aside(inputs.device):
            self._network.today.restore()
            todays = self._scores_with(self._network.today, inputs, compared)
        scores = self._scores_with(self._network.contents, inputs, draws)
        self._network.require_same(scores[:, :compared], todays)
        return scores

    def _scores_with(self, contents: Contents, inputs: Inputs, draws: int) -> Tensor:
        """The attributes are put back after every call, so that none leaves anything behind."""
        try:
            if self._way is Way.ONE_DRAW:
                return self._in_a_loop(contents, inputs, draws)
            return self._at_once(inputs, draws)
        finally:
            self._network.contents.restore()

    def _at_once(self, inputs: Inputs, draws: int) -> Tensor:
        lanes, generators = Lanes(self._means, self._shortcuts), randomness.state_outside_torch()
        with warnings.catch_warnings(), self._room.measuring(len(inputs) * draws, inputs.size):
            warnings.filterwarnings("ignore", "There is a performance drop|torch.searchsorted")
            scores = in_lanes(
                lambda one: self._once(inputs, one, lanes), inputs.tensors, draws, lanes
            )
        if generators != randomness.state_outside_torch():
            raise RuntimeError("the draws have shared the module's own random numbers")
        return scores

    def _in_a_loop(self, contents: Contents, inputs: Inputs, draws: int) -> Tensor:
        scores = []
        self._frozen.forget()
        for count in range(draws):
            with self._frozen.reused(is_first=count == 0):
                scores.append(self._once(inputs, inputs.tensors, Lanes(self._means, {})))
            if contents.restore():  # A frozen layer may have had that side effect.
                self._frozen.forget()
            elif count == 0:  # None has, and looking through a large one takes long.
                contents = self._around_frozen
        return torch.stack(scores)[None]

    def _once(self, inputs: Inputs, example: Sequence[Tensor], lanes: Lanes) -> Tensor:
        """One example's scores under one draw, of shape (classes,)."""
        weights = [
            lanes.blanks[index] if index in lanes.blanks else draw(mean, width)
            for index, (mean, width) in enumerate(self._moments)
        ]
        own = [part.clone() for part in example]  # The module may write to its input.
        with Holding(self._module, self._places, weights), lanes:
            scores = inputs.scores(self._module, own).clone()  # which `lanes` must see
        if scores.squeeze().ndim > 1:
            raise ValueError(
                "the module must give a tensor of scores, (examples, classes), or one logit an "
                f"example; for one example it gave shape {tuple(scores.shape)}"
            )
        return scores.reshape(-1)
