"""A stage as Triton source.

A tile is (CHUNKS, ROWS, LANES): a row's columns are dealt to a few threads, and each holds several
chunks. So a sum adds in float32 within a thread before it widens, and few threads repeat a row's
own arithmetic. Widths are arguments, offsets are 64-bit, and θ is read through its strides.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

from torchbounds.kernels.tracing.emitter import Emitter
from torchbounds.kernels.tracing.graph import BOOLEAN, COLUMN, ROW, TILE, Axes, Place
from torchbounds.kernels.tracing.instructions import IDENTITY, NONE, Format, Value
from torchbounds.kernels.tracing.stages import Stage

_TYPES = {1: "tl.int1", 32: "tl.float32", 64: "tl.float64"}
_TEMPLATES = {
    **{op: f"{{0}} {op} {{1}}" for op in ("+", "-", "*", "/", "<", "<=", "==", "!=")},
    **{op: f"tl.{op}({{0}})" for op in ("abs", "sqrt", "floor", "exp", "log")},
    **{op: f"{op}({{0}})" for op in ("exponent", "power_of_two")},
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "not": "{0} == 0",
    "neg": "-{0}",
    "fma": "{0} * {1} + {2}",
    "where": "tl.where({0}, {1}, {2})",
}
_SHAPES = {
    NONE: "()",
    frozenset({ROW}): "(1, ROWS, 1)",
    frozenset({COLUMN}): "(CHUNKS, 1, LANES)",
    TILE: "(CHUNKS, ROWS, LANES)",
}
_MASKS = {
    NONE: "group >= 0",
    frozenset({ROW}): "has_row",
    frozenset({COLUMN}): "has_column",
    TILE: "inside",
}
_HEAD = """\
import triton
import triton.language as tl

from torchbounds.kernels.cuda.shared import across_programs, exponent, power_of_two


@triton.jit(do_not_specialize=["rows", "all_rows", "number", "copies"])
def stage(
    rows, all_rows, columns, number, copies, exchange, {parameters},
    CHUNKS: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
):
    group, split, turn = tl.program_id(0), tl.program_id(1), 0
    row = (group.to(tl.int64) * ROWS + tl.arange(0, ROWS))[None, :, None]
    has_row, copy = row < rows, (group % copies).to(tl.int64)
    lane = tl.arange(0, CHUNKS)[:, None, None] * LANES + tl.arange(0, LANES)[None, None, :]
"""


class TritonCode(Emitter):
    """With `resident`, a tile holds whole rows, which are read once and stay in registers."""

    native = frozenset({"exp", "log"})

    def __init__(
        self, stage: Stage, formats: Mapping[str, Format], narrow: bool, resident: bool
    ) -> None:
        super().__init__(stage, formats, narrow)
        self.parameters: dict[tuple[str, str], str] = {}  # by tensor and field of `Strided`
        self.passes = 0
        self._lines: list[str] = []
        self._names, self._depth = itertools.count(), 1
        if resident:
            self._place_tile("0")
            self.open = TILE

    def text(self) -> str:
        self.emit()
        return _HEAD.format(parameters=", ".join(self.parameters.values())) + "".join(self._lines)

    def _line(self, code: str) -> None:
        self._lines.append(f"{'    ' * self._depth}{code}\n")

    def _named(self, code: str, bits: int, axes: Axes) -> Value:
        name = f"v{next(self._names)}"
        self._line(f"{name} = {code}")
        return Value(name, bits, axes)

    def _place_tile(self, first: str) -> None:
        self._line(f"column = ({first} + lane).to(tl.int64)")
        self._line("has_column = column < columns")
        self._line("inside = has_row & has_column")

    def _spread(self, value: Value, axes: Axes) -> str:
        return (
            value.code if axes <= value.axes else f"tl.broadcast_to({value.code}, {_SHAPES[axes]})"
        )

    def constant(self, value: float, bits: int) -> Value:
        # A bare literal would be rounded to float32.
        return Value(f"tl.full((), float('{value!r}'), {_TYPES[bits]})", bits, NONE)

    def index(self, kind: str, which: str) -> Value:
        if kind == "position":
            return self._named(f"{which}.to(tl.float64)", 64, frozenset({which}))
        name = {ROW: "all_rows", COLUMN: "columns"}[which] if kind == "size" else "number"
        return self._named(f"(tl.full((), 0, tl.int64) + {name}).to(tl.float64)", 64, NONE)

    def cast(self, value: Value, bits: int) -> Value:
        if bits == value.bits:
            return value
        return self._named(f"{value.code}.to({_TYPES[bits]})", bits, value.axes)

    def operate(self, op: str, *operands: Value) -> Value:
        code = _TEMPLATES[op].format(*(operand.code for operand in operands))
        axes = NONE.union(*(operand.axes for operand in operands))
        if op in BOOLEAN and not axes:
            code = f"tl.where({code}, 1, 0) != 0"  # The interpreter would broadcast it as a float.
        return self._named(code, 1 if op in BOOLEAN else operands[-1].bits, axes)

    # Memory

    def _field(self, tensor: str, name: str) -> str:
        return self.parameters.setdefault((tensor, name), f"{name}_{len(self.parameters)}")

    def _address(self, tensor: str, **indices: str | int) -> str:
        terms = [self._field(tensor, "tensor")]
        for name, index in indices.items():
            if name == "column" and self.formats[tensor].dense:
                terms.append(str(index))
            elif index:
                wide = f"tl.full((), {index}, tl.int64)" if isinstance(index, int) else index
                terms.append(f"{wide} * {self._field(tensor, name)}")
        return " + ".join(terms)

    def _locate(self, place: Place, axes: Axes, **indices: str) -> str:
        at = {axis: axis for axis in (ROW, COLUMN) if axis in axes} | indices
        return self._address(place.tensor, level=place.level, task=place.task, **at)

    def _read(self, tensor: str, address: str, mask: str, axes: Axes) -> Value:
        bits = max(32, 8 * self.formats[tensor].dtype.itemsize)
        return self._named(f"tl.load({address}{mask}).to({_TYPES[bits]})", bits, axes)

    def load(self, place: Place, axes: Axes) -> Value:
        mask = f", {_MASKS[axes]}, 0.0" if axes else ""
        return self._read(place.tensor, self._locate(place, axes), mask, axes)

    def store(self, place: Place, value: Value, axes: Axes) -> None:
        mask = f", {_MASKS[axes]}" if axes else ""
        self._line(f"tl.store({self._locate(place, axes)}, {self._spread(value, axes)}{mask})")

    def _add(self, address: str, terms: str, mask: str) -> None:
        # Programs that share a row each have all of the row's own values.
        once = {"has_row": "row < tl.where(split == 0, rows, 0)", _MASKS[NONE]: "split == 0"}
        mask = once.get(mask, mask)
        self._line(f"tl.atomic_add({address}, {terms}.to(tl.float64), {mask}, sem='relaxed')")

    def add(self, place: Place, value: Value, axes: Axes) -> None:
        address = self._locate(place, axes, row="copy")
        terms = f"tl.where({_MASKS[axes]}, {value.code}, 0.0).to(tl.float64)"
        if COLUMN in axes:
            self._add(address, f"tl.sum({terms}, 1, keep_dims=True)", "has_column")
        else:
            self._add(address, f"tl.sum({terms})", _MASKS[NONE])

    def _entry(self, table: str, index: Value) -> str:
        known = f"({index.code} >= 0) & ({index.code} < {self._field(table, 'entries')})"
        return self._named(f"tl.where({known}, {index.code}, 0.0).to(tl.int32)", 32, NONE).code

    def gather(self, table: str, index: Value) -> list[Value]:
        entry, levels = self._entry(table, index), range(self.formats[table].terms)
        addresses = (self._address(table, level=level, column=entry) for level in levels)
        return [self._read(table, address, "", index.axes) for address in addresses]

    def scatter(self, table: str, index: Value, terms: Sequence[Value]) -> None:
        entry = self._entry(table, index)
        for level, term in enumerate(terms):
            address = self._address(table, row="copy", level=level, column=entry)
            self._add(address, self._spread(term, index.axes), _MASKS[index.axes])

    # Variables and loops

    def variable(self, start: Value, axes: Axes) -> Value:
        return self._named(self._spread(start, axes), start.bits, axes)

    def read(self, variable: Value) -> Value:
        return self._named(*variable)

    def write(self, variable: Value, value: Value) -> None:
        self._line(f"{variable.code} = {self._spread(value, variable.axes)}")

    def any(self, condition: Value) -> Value:
        if not condition.axes:
            return condition
        holds = f"({condition.code} & {_MASKS[condition.axes]}).to(tl.int32)"
        return self._named(f"tl.max({holds}) > 0", 1, NONE)

    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        going = self.variable(condition(), NONE)
        self._line(f"while {going.code}:")
        self._depth += 1
        yield
        self.write(going, condition())
        self._depth -= 1

    def columns(self) -> Iterator[None]:
        self.passes += 1 if self._depth == 1 else 2
        first = self._named("split.to(tl.int64) * (CHUNKS * LANES)", 64, NONE).code
        self._line(f"while {first} < columns:")
        self._depth += 1
        self._place_tile(first)
        yield
        self._line(f"{first} += tl.num_programs(1) * (CHUNKS * LANES)")
        self._depth -= 1
        if self.stage.scratch:
            self._line("tl.debug_barrier()")

    def running(self, op: str) -> Value:
        start = f"tl.full((1, ROWS, LANES), float('{IDENTITY[op]}'), tl.float64)"
        return self._named(start, 64, TILE)

    def _folded(self, op: str, terms: Value) -> str:
        padding = self.constant(IDENTITY[op], terms.bits).code
        counted = f"tl.where(inside, {self._spread(terms, TILE)}, {padding})"
        return f"tl.{op}({counted}, 0, keep_dims=True)"

    def include(self, op: str, running: Value, terms: Value) -> None:
        template = "{0} + {1}" if op == "sum" else "tl.maximum({0}, {1})"
        folded = f"{self._folded(op, terms)}.to(tl.float64)"
        self._line(f"{running.code} = {template.format(running.code, folded)}")

    def total(self, op: str, running: Value) -> Value:
        found = self._row_value(f"tl.{op}({running.code}, 2, keep_dims=True)")
        self._line("if exchange is not None:")
        self._line("    turn += 1")
        self._line(
            f"    {found.code} = across_programs({found.code}, exchange, turn, {op == 'max'})"
        )
        return self._shared(found)

    def collapse(self, op: str, terms: Value) -> Value:
        # A search only steers, so its sums stay in the terms' precision.
        widened = "" if self._depth > 1 and not self.step_of else ".to(tl.float64)"
        whole = f"tl.{op}({self._folded(op, terms)}{widened}, 2, keep_dims=True).to(tl.float64)"
        return self._shared(self._row_value(whole))

    def _row_value(self, code: str) -> Value:
        return self._named(code, 64, frozenset({ROW}))

    def _shared(self, found: Value) -> Value:
        """A stage without rows runs as one row, whose sums are scalars."""
        return found if ROW in self.stage.axes else self._named(f"tl.sum({found.code})", 64, NONE)
