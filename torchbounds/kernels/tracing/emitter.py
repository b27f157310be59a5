"""The order in which a stage's nodes are computed. A backend supplies the instructions.

Code runs for each row, and opens a pass over the columns when it needs one. Whatever does not
vary in a loop is computed before it, and sums that are ready together share one loop.
"""

import contextlib
from collections.abc import Hashable, Iterator, Mapping, Sequence

from torchbounds.kernels.tracing import graph
from torchbounds.kernels.tracing.functions import EXPANSIONS
from torchbounds.kernels.tracing.graph import COLUMN, ROW, TILE, Axes, Loop, Node
from torchbounds.kernels.tracing.instructions import NONE, Format, Instructions, Value
from torchbounds.kernels.tracing.stages import Stage


class Emitter(Instructions):
    def __init__(self, stage: Stage, formats: Mapping[str, Format], narrow: bool) -> None:
        self.stage, self.formats, self.narrow = stage, formats, narrow
        self.values: dict[Node, Value] = {}
        self.open: Axes = frozenset({ROW})
        self.pending = list(stage.effects)
        self.in_memory = dict(stage.kept)
        self.step_of: dict[Loop, Value] = {}
        self._rough = stage.rough_nodes() - {*stage.kept}
        self._has_terms: dict[Node, Value] = {}  # whether a series has written to its scratch

    def emit(self) -> None:
        while self.pending:
            effect = self.pending[0]
            if effect.axes <= self.open:
                self._carry_out(effect)
            else:
                self._pass(effect)

    def bits(self, found: Node) -> int:
        return 32 if self.narrow and (found.axes >= TILE or found in self._rough) else 64

    def value(self, root: Node, bits: int | None = None) -> Value:
        if root.op == "constant":
            return self.constant(root.detail, bits or 64)
        if root not in self.values:
            for found in graph.ordered([root], lambda x: self._is_known(x) or x.op in graph.LOOPS):
                if found not in self.values and found.op != "constant":
                    self._compute(found)
        value = self.values[root]
        return value if value.bits == 1 else self.cast(value, bits or value.bits)

    def _is_known(self, found: Node) -> bool:
        return found in self.in_memory or found in self.values

    def _compute(self, found: Node) -> None:
        op, bits = found.op, self.bits(found)
        if found in self._has_terms:
            total = self.load_if(self._has_terms[found], self.in_memory[found])
            self.values[found] = self.cast(total, bits)
        elif self._is_known(found) or op == "load":
            place = self.in_memory.get(found, found.detail)
            self.values[found] = self.cast(self.load(place, found.axes), bits)
        elif op == "solution":
            self._iterate(found)
        elif op in graph.REDUCTIONS:
            (self._pass if found.detail == COLUMN else self._series)(found)
        elif op == "gather":
            terms = self.gather(found.detail.tensor, self.value(found.arguments[0]))
            for level, term in enumerate(terms):
                sibling = graph.apply(
                    op, *found.arguments, detail=found.detail._replace(level=level)
                )
                self.values[sibling] = self.cast(term, bits)
        elif op == "position" and isinstance(found.detail, Loop):
            self.values[found] = self.cast(self.step_of[found.detail], bits)
        elif op in ("position", "size", "number"):
            self.values[found] = self.index(op, found.detail)
        elif op in EXPANSIONS and op not in self.native:
            self.values[found] = self.value(EXPANSIONS[op](found.arguments[0], bits), bits)
        else:
            self.values[found] = self._arithmetic(found, bits)

    def _arithmetic(self, found: Node, bits: int) -> Value:
        operands = [self.value(argument, bits) for argument in found.arguments]
        result, last = self.operate(found.op, *operands), found.arguments[-1]
        if (
            found.op == "-"
            and found.axes >= TILE
            and self.bits(last) > bits
            and last.op != "constant"
        ):
            # A weight near its location needs the digits that the location lost in rounding.
            lost = self.operate("-", self.value(last, 64), self.cast(operands[1], 64))
            return self.operate("-", result, self.cast(lost, bits))
        return result

    def _carry_out(self, effect: Node) -> None:
        if effect in self.pending:
            self.pending.remove(effect)
        values = [self.value(argument) for argument in effect.arguments]
        if effect.op == "scatter":
            self.scatter(effect.detail.tensor, values[0], values[1:])
        else:
            (self.store if effect.op == "store" else self.add)(
                effect.detail, values[0], effect.axes
            )

    @contextlib.contextmanager
    def _inside(self, axis: Hashable) -> Iterator[None]:
        outside = self.values, self.open
        self.values, self.open = dict(self.values), self.open | {axis}
        yield
        self.values, self.open = outside

    def _invariants(self, bodies: Sequence[Node]) -> list[Node]:
        def can_precede(found: Node) -> bool:
            return found.axes <= self.open or self._is_known(found) or found in self.stage.scratch

        return [x for x in graph.frontier(bodies, can_precede) if x.op != "constant"]

    def _prepare(self, bodies: Sequence[Node]) -> None:
        for found in self._invariants(bodies):
            if found.axes <= self.open:
                self.value(found)
            elif not self._is_known(found):
                self._series_of_passes(found)

    def _is_ready(self, found: Node) -> bool:
        """Whether a loop's invariants can be had without running another loop."""
        under = graph.ordered(self._invariants(found.arguments), self._is_known)
        return not any(x.op in graph.LOOPS and not self._is_known(x) for x in under)

    def _companions(self, first: Node, axis: Hashable, axes: Axes) -> list[Node]:
        """The reductions that can share a loop with this one, whose invariants are then known."""
        self._prepare(first.arguments)
        alike = (x for x in self.stage.nodes if x.op in graph.REDUCTIONS and x.detail == axis)
        group = [x for x in alike if x.axes == axes and not self._is_known(x) and self._is_ready(x)]
        self._prepare([argument for found in group for argument in found.arguments])
        return group

    def _pass(self, first: Node) -> None:
        """Sums and maxima over the columns, and any stores that are ready."""
        if COLUMN in self.open:  # The backend holds the whole row.
            in_search = any(isinstance(x, Loop) and x.count is None for x in self.open)
            steers = first in self._rough or (in_search and not self._in_series())
            self.values[first] = self.collapse(first.op, self.value(first.arguments[0]), steers)
            return
        group = self._companions(first, COLUMN, first.axes - {COLUMN})
        waiting = self.pending if self.open == {ROW} else []
        effects = [x for x in waiting if COLUMN in x.axes and self._is_ready(x)]
        self._prepare([argument for effect in effects for argument in effect.arguments])
        totals = [self.running(found.op) for found in group]
        for _ in self.columns():
            with self._inside(COLUMN):
                for found, total in zip(group, totals, strict=True):
                    self.include(found.op, total, self.value(found.arguments[0]))
                for effect in effects:
                    self._carry_out(effect)
        for found, total in zip(group, totals, strict=True):
            self.values[found] = self.total(found.op, total)

    def _in_series(self) -> bool:
        return any(isinstance(x, Loop) and x.count is not None for x in self.open)

    def _steps(self, loop: Loop) -> Iterator[Value]:
        """A loop over a series, which gives whether each element has a term at this step."""
        assert loop.count is not None
        count = self.value(loop.count, self.bits(loop.count))
        step = self.variable(self.constant(0, count.bits), NONE)

        def unfinished() -> Value:
            return self.operate("<", self.read(step), count)

        for _ in self.repeat(lambda: self.any(unfinished())):
            with self._inside(loop):
                self.step_of[loop] = self.read(step)
                yield unfinished()
                self.write(step, self.operate("+", self.read(step), self.constant(1, count.bits)))

    def _term(self, found: Node, counts: Value) -> Value:
        bits = self.bits(found)
        term = self.value(found.arguments[0], bits)
        return self.operate("where", counts, term, self.constant(0, bits))

    def _series(self, first: Node) -> None:
        group = self._companions(first, first.detail, first.axes)
        totals = [self.variable(self.constant(0, self.bits(x)), x.axes & TILE) for x in group]
        for counts in self._steps(first.detail):
            for found, total in zip(group, totals, strict=True):
                self.write(total, self.operate("+", self.read(total), self._term(found, counts)))
        self.values.update(zip(group, map(self.read, totals), strict=True))

    def _series_of_passes(self, first: Node) -> None:
        """A series for each weight whose terms need sums over the row.

        It adds up in memory, which a series without terms never touches.
        """
        group = self._companions(first, first.detail, first.axes)
        places = [self.stage.scratch[found] for found in group if found in self.stage.scratch]
        group = [found for found in group if found in self.stage.scratch]
        zero = self.constant(0, self.bits(first.detail.count))
        has_terms = self.any(self.operate("<", zero, self.value(first.detail.count, zero.bits)))
        for counts in self._steps(first.detail):
            is_later = self.operate("<", zero, self.step_of[first.detail])
            self._prepare([found.arguments[0] for found in group])
            for _ in self.columns():
                with self._inside(COLUMN):
                    for found, place in zip(group, places, strict=True):
                        term = self.cast(self._term(found, counts), 64)
                        total = self.operate("+", self.load_if(is_later, place), term)
                        self.store(place, total, TILE)
        self.in_memory.update(zip(group, places, strict=True))
        self._has_terms.update(dict.fromkeys(group, has_terms))

    def _iterate(self, found: Node) -> None:
        loop, size, axes = found.detail[0], len(found.arguments) // 2, found.axes & TILE
        starts, (*following, done) = found.arguments[:size], found.arguments[size:]
        self._prepare(found.arguments)
        state = [self.variable(self.value(start, self.bits(found)), axes) for start in starts]
        active = self.variable(self.operate("<", *(self.constant(x, 64) for x in (0, 1))), axes)
        left = self.variable(self.constant(loop.steps, 32), NONE)

        def unfinished() -> Value:
            allowed = self.operate("<", self.constant(0, 32), self.read(left))
            return self.operate("and", allowed, self.any(self.read(active)))

        for _ in self.repeat(unfinished):
            with self._inside(loop):
                for i, part in enumerate(state):
                    current = graph.node("state", (), (loop, i), found.axes | {loop})
                    self.values[current] = self.read(part)
                results = [self.value(x, self.bits(found)) for x in following]
                moving, going_on = self.read(active), self.operate("not", self.value(done))
                for part, result in zip(state, results, strict=True):
                    self.write(part, self.operate("where", moving, result, self.read(part)))
                self.write(active, self.operate("and", moving, going_on))
                self.write(left, self.operate("-", self.read(left), self.constant(1, 32)))
        for i, part in enumerate(state):
            end = graph.node("solution", found.arguments, (loop, i), found.axes)
            self.values[end] = self.read(part)
