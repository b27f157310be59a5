"""Cutting a graph into at most four kernels, so that no arithmetic is repeated without need.

In order: what all rows share, the pass over the weights, what remains for each row, and what
follows from sums over the rows. Values cross between them in float64 buffers.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from torchbounds.kernels.tracing import graph
from torchbounds.kernels.tracing.functions import EXPANSIONS
from torchbounds.kernels.tracing.graph import COLUMN, ROW, TILE, Node, Place

_CHEAP = 12  # operations, which cost less than a launch even when threads repeat them
_LEAVES = ("constant", "load", "size", "number", "position", "state")
_BUFFERS = {(): "shared", (COLUMN,): "columns", (ROW,): "rows", (COLUMN, ROW): "weights"}


def store(place: Place, value: Node, axes: graph.Axes | None = None) -> Node:
    return graph.node("store", [value], place, value.axes if axes is None else axes)


def scatter(table: str, index: Node, terms: Iterable[Node]) -> Node:
    """Adds the terms to a table's entry."""
    return graph.node("scatter", [index, *terms], Place(table), index.axes)


def cost(nodes: Iterable[Node]) -> int:
    """Roughly how many instructions the nodes take, counting a loop's body once."""
    dear = {"/": 8, "sqrt": 8, "solution": 50, **dict.fromkeys(EXPANSIONS, 15)}
    return sum(dear.get(x.op, 1) for x in nodes if x.op not in _LEAVES)


@dataclass
class Stage:
    """One kernel: its stores, and where it finds the nodes that earlier kernels computed."""

    effects: list[Node]
    kept: dict[Node, Place]
    scratch: dict[Node, Place] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.nodes = graph.ordered(self.effects, self.kept.__contains__)
        self.axes = TILE & frozenset().union(*(x.axes for x in self.nodes))

    def rough_nodes(self) -> set[Node]:
        """The rough iterations, and each row's values that nothing else uses."""

        def is_rough(x: Node) -> bool:
            return x.op == "solution" and x.detail[0].rough and x not in self.kept

        exact = graph.ordered(self.effects, lambda x: x in self.kept or is_rough(x))
        return {x for x in self.nodes if ROW in x.axes} - {x for x in exact if not is_rough(x)}


class KernelStages:
    """The stages that carry out some stores.

    Attributes:
        buffers: For each buffer that they need, its levels and the axes along which it varies.
        before, after: The stages on each side of totalling the buffers named "… sums".
    """

    def __init__(
        self, effects: list[Node], earlier: dict[Node, Place], saves: bool, short_rows: bool
    ) -> None:
        """`earlier` is what a forward pass kept, and `saves` keeps what a backward one needs.

        With `short_rows` no thread repeats a row's arithmetic, so it stays in the pass.
        """
        self.kept, self._prefix = dict(earlier), "backward " if earlier else ""
        self.buffers: dict[str, tuple[int, graph.Axes]] = {}
        self._levels: Counter[str] = Counter()
        self.before: list[Stage] = []
        self.after: list[Stage] = []

        totals = [x for x in self._under(effects) if x.op == "sum" and x.detail == ROW]
        late = [x for x in effects if set(totals).intersection(self._under([x]))]
        places = {x: self._place(x, " sums") for x in totals}
        effects = [x for x in effects if x not in late]
        effects += [graph.node("add", x.arguments, places[x], x.axes | {ROW}) for x in totals]

        by_row = [x for x in effects if ROW in x.axes]
        shared = [x for x in effects if ROW not in x.axes]
        needed = self._computed(graph.frontier(by_row, self._is_shared))
        if shared or any(x.axes for x in self._under(needed)) or self._cost(needed) > _CHEAP:
            self._add(self.before, shared, needed)

        over_tiles = [x for x in by_row if COLUMN in x.axes]
        rest = [x for x in by_row if COLUMN not in x.axes]
        passes = self._computed(graph.frontier(rest, self._is_pass))
        solved = self._solved(by_row) if saves else []
        in_tiles = [x for x in solved if COLUMN in x.axes or self._is_pass(x)]
        if short_rows or self._cost(rest, passes) <= _CHEAP:
            self._add(self.before, by_row, solved)
        else:
            self._add(self.before, over_tiles, passes + in_tiles)
            self._add(self.before, rest, solved)
        self.kept |= places
        self._add(self.after, late, [])

    def _under(self, roots: Iterable[Node], stops: Iterable[Node] = ()) -> list[Node]:
        ends = {*stops, *self.kept}
        return graph.ordered(roots, ends.__contains__)

    def _computed(self, nodes: Iterable[Node]) -> list[Node]:
        return [x for x in dict.fromkeys(nodes) if x.op not in _LEAVES and x not in self.kept]

    def _cost(self, roots: list[Node], given: Iterable[Node] = ()) -> int:
        return cost(self._computed(self._under(roots, given)))

    def _is_shared(self, node: Node) -> bool:
        return node in self.kept or (node.axes <= {COLUMN} and node.op not in graph.BOOLEAN)

    def _is_pass(self, node: Node) -> bool:
        passes = graph.sums_columns(node) or graph.repeats_passes(node)
        return node in self.kept or (passes and node.axes <= {ROW})

    def _solved(self, roots: list[Node]) -> list[Node]:
        """Results that a backward pass would rather read than find again."""
        loops = [x for x in self._under(roots) if x.op in graph.LOOPS]
        return [x for x in loops if x.axes == {ROW} or (x.axes == TILE and x.op == "solution")]

    def _place(self, node: Node, suffix: str = "") -> Place:
        name = self._prefix + _BUFFERS[tuple(sorted(map(str, node.axes)))] + suffix
        self._levels[name] += 1
        self.buffers[name] = self._levels[name], node.axes
        return Place(name, self._levels[name] - 1)

    def _add(self, stages: list[Stage], effects: list[Node], keep: list[Node]) -> None:
        places = {x: self._place(x) for x in self._computed(keep)}
        if effects or places:
            stage = Stage(effects + [store(p, x) for x, p in places.items()], dict(self.kept))
            nested = [x for x in self._computed(stage.nodes) if x.axes == TILE]
            stage.scratch = {
                x: self._place(x, " scratch") for x in nested if graph.repeats_passes(x)
            }
            stages.append(stage)
            self.kept |= places
