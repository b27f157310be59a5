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

    def bits(self, node: Node) -> int:
        return 32 if self.narrow and (node.axes >= TILE or node in self._rough) else 64

    def value(self, root: Node, bits: int | None = None) -> Value:
        if root.op == "constant":
            return self.constant(root.detail, bits or 64)
        if root not in self.values:
            for node in graph.ordered([root], lambda x: self._is_known(x) or x.op in graph.LOOPS):
                if node not in self.values and node.op != "constant":
                    self._compute(node)
        value = self.values[root]
        return value if value.bits == 1 else self.cast(value, bits or value.bits)

    def _is_known(self, node: Node) -> bool:
        return node in self.in_memory or node in self.values

    def _compute(self, node: Node) -> None:
        op, bits = node.op, self.bits(node)
        if node in self._has_terms:
            total = self.load_if(self._has_terms[node], self.in_memory[node])
            self.values[node] = self.cast(total, bits)
        elif self._is_known(node) or op == "load":
            place = self.in_memory.get(node, node.detail)
            self.values[node] = self.cast(self.load(place, node.axes), bits)
        elif op == "solution":
            self._iterate(node)
        elif op in graph.REDUCTIONS:
            (self._pass if node.detail == COLUMN else self._series)(node)
        elif op == "gather":
            terms = self.gather(node.detail.tensor, self.value(node.arguments[0]))
            for level, term in enumerate(terms):
                sibling = graph.apply(op, *node.arguments, detail=node.detail._replace(level=level))
                self.values[sibling] = self.cast(term, bits)
        elif op == "position" and isinstance(node.detail, Loop):
            self.values[node] = self.cast(self.step_of[node.detail], bits)
        elif op in ("position", "size", "number"):
            self.values[node] = self.index(op, node.detail)
        elif op in EXPANSIONS and op not in self.native:
            self.values[node] = self.value(EXPANSIONS[op](node.arguments[0], bits), bits)
        else:
            self.values[node] = self._arithmetic(node, bits)

    def _arithmetic(self, node: Node, bits: int) -> Value:
        operands = [self.value(argument, bits) for argument in node.arguments]
        result, last = self.operate(node.op, *operands), node.arguments[-1]
        if (
            node.op == "-"
            and node.axes >= TILE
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
        def can_precede(node: Node) -> bool:
            return node.axes <= self.open or self._is_known(node) or node in self.stage.scratch

        return [x for x in graph.frontier(bodies, can_precede) if x.op != "constant"]

    def _prepare(self, bodies: Sequence[Node]) -> None:
        for node in self._invariants(bodies):
            if node.axes <= self.open:
                self.value(node)
            elif not self._is_known(node):
                self._series_of_passes(node)

    def _is_ready(self, node: Node) -> bool:
        """Whether a loop's invariants can be had without running another loop."""
        under = graph.ordered(self._invariants(node.arguments), self._is_known)
        return not any(x.op in graph.LOOPS and not self._is_known(x) for x in under)

    def _companions(self, first: Node, axis: Hashable, axes: Axes) -> list[Node]:
        """The reductions that can share a loop with this one, whose invariants are then known."""
        self._prepare(first.arguments)
        alike = (x for x in self.stage.nodes if x.op in graph.REDUCTIONS and x.detail == axis)
        group = [x for x in alike if x.axes == axes and not self._is_known(x) and self._is_ready(x)]
        self._prepare([argument for node in group for argument in node.arguments])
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
        totals = [self.running(node.op) for node in group]
        for _ in self.columns():
            with self._inside(COLUMN):
                for node, total in zip(group, totals, strict=True):
                    self.include(node.op, total, self.value(node.arguments[0]))
                for effect in effects:
                    self._carry_out(effect)
        for node, total in zip(group, totals, strict=True):
            self.values[node] = self.total(node.op, total)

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

    def _term(self, node: Node, counts: Value) -> Value:
        bits = self.bits(node)
        term = self.value(node.arguments[0], bits)
        return self.operate("where", counts, term, self.constant(0, bits))

    def _series(self, first: Node) -> None:
        group = self._companions(first, first.detail, first.axes)
        totals = [self.variable(self.constant(0, self.bits(x)), x.axes & TILE) for x in group]
        for counts in self._steps(first.detail):
            for node, total in zip(group, totals, strict=True):
                self.write(total, self.operate("+", self.read(total), self._term(node, counts)))
        self.values.update(zip(group, map(self.read, totals), strict=True))

    def _series_of_passes(self, first: Node) -> None:
        """A series for each weight whose terms need sums over the row.

        It adds up in memory, which a series without terms never touches.
        """
        group = self._companions(first, first.detail, first.axes)
        places = [self.stage.scratch[node] for node in group if node in self.stage.scratch]
        group = [node for node in group if node in self.stage.scratch]
        zero = self.constant(0, self.bits(first.detail.count))
        has_terms = self.any(self.operate("<", zero, self.value(first.detail.count, zero.bits)))
        for counts in self._steps(first.detail):
            is_later = self.operate("<", zero, self.step_of[first.detail])
            self._prepare([node.arguments[0] for node in group])
            for _ in self.columns():
                with self._inside(COLUMN):
                    for node, place in zip(group, places, strict=True):
                        term = self.cast(self._term(node, counts), 64)
                        total = self.operate("+", self.load_if(is_later, place), term)
                        self.store(place, total, TILE)
        self.in_memory.update(zip(group, places, strict=True))
        self._has_terms.update(dict.fromkeys(group, has_terms))

    def _iterate(self, node: Node) -> None:
        loop, size, axes = node.detail[0], len(node.arguments) // 2, node.axes & TILE
        starts, (*following, done) = node.arguments[:size], node.arguments[size:]
        self._prepare(node.arguments)
        state = [self.variable(self.value(start, self.bits(node)), axes) for start in starts]
        active = self.variable(self.operate("<", *(self.constant(x, 64) for x in (0, 1))), axes)
        left = self.variable(self.constant(loop.steps, 32), NONE)

        def unfinished() -> Value:
            allowed = self.operate("<", self.constant(0, 32), self.read(left))
            return self.operate("and", allowed, self.any(self.read(active)))

        for _ in self.repeat(unfinished):
            with self._inside(loop):
                for i, part in enumerate(state):
                    current = graph.node("state", (), (loop, i), node.axes | {loop})
                    self.values[current] = self.read(part)
                results = [self.value(x, self.bits(node)) for x in following]
                moving, going_on = self.read(active), self.operate("not", self.value(done))
                for part, result in zip(state, results, strict=True):
                    self.write(part, self.operate("where", moving, result, self.read(part)))
                self.write(active, self.operate("and", moving, going_on))
                self.write(left, self.operate("-", self.read(left), self.constant(1, 32)))
        for i, part in enumerate(state):
            end = graph.node("solution", node.arguments, (loop, i), node.axes)
            self.values[end] = self.read(part)
