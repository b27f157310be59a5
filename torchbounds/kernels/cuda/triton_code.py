"""A stage as Triton source.

A tile has rows, chunks and lanes: a row's columns are dealt to a few threads, and each holds
several chunks. So a sum adds in float32 within a thread before it widens, and few threads repeat a
row's own arithmetic. Widths are arguments, offsets are 64-bit, and θ is read through its strides.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import triton

from torchbounds.kernels.tracing.emitter import Emitter
from torchbounds.kernels.tracing.graph import BOOLEAN, COLUMN, ROW, TILE, Axes, Place
from torchbounds.kernels.tracing.instructions import IDENTITY, NONE, Format, Value
from torchbounds.kernels.tracing.stages import Stage

# Threads must go to the lanes and then the rows, never the chunks. After the lanes, Triton 3.6
# fills the first axis, and later versions the second.
_ROW_AXIS = 0 if triton.__version__.startswith("3.6.") else 1
_CHUNK_AXIS = 1 - _ROW_AXIS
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
# `tl.exp` spends three more instructions on results below 1e-38.
_NARROW_TEMPLATES = _TEMPLATES | {"exp": f"tl.exp2({{0}} * {1 / math.log(2)!r})"}
_SIZES = "rows", "all_rows", "columns", "number", "copies", "settings"
_SHARING = "partials", "slots", "parts", "known", "until"
_HEAD = """\
import triton
import triton.language as tl

from torchbounds.kernels.cuda.shared import across_launches, exponent, four_terms, power_of_two


@triton.jit(do_not_specialize={loose}, do_not_specialize_on_alignment={unaligned})
def stage({parameters}, CHUNKS: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr):
"""


class Variant(NamedTuple):
    """What one compilation of a stage assumes of a launch."""

    resident: bool = False  # A tile holds whole rows, which are read once and stay in registers.
    whole: bool = False  # The width is a whole number of tiles, so no column needs a mask.
    shared: bool = False  # Programs share a row and its sums. See `across_launches`.
    by_setting: bool = False  # There are several settings.


def _shape(rows: str = "1", chunks: str = "1", lanes: str = "1") -> str:
    first, second = (rows, chunks) if _ROW_AXIS == 0 else (chunks, rows)
    return f"({first}, {second}, {lanes})"


def _along(axis: int, length: str) -> str:
    index = ", ".join(":" if each == axis else "None" for each in range(3))
    return f"tl.arange(0, {length})[{index}]"


_SHAPES = {
    NONE: "()",
    frozenset({ROW}): _shape(rows="ROWS"),
    frozenset({COLUMN}): _shape(chunks="CHUNKS", lanes="LANES"),
    TILE: _shape("ROWS", "CHUNKS", "LANES"),
}


class TritonCode(Emitter):
    """The kernel takes `pointers`, `strides`, the sizes, what sharing needs, and then the tile.

    Attributes:
        passes: How deep in loops each pass over the columns lies.
        totals: How many sums and maxima the passes take.
    """

    native = frozenset({"exp", "log"})

    def __init__(
        self, stage: Stage, formats: Mapping[str, Format], narrow: bool, variant: Variant
    ) -> None:
        super().__init__(stage, formats, narrow)
        self.variant, self.totals = variant, 0
        self.passes: list[int] = []
        self.pointers: dict[str, str] = {}  # the parameter for each tensor
        self.strides: dict[tuple[str, str], str] = {}  # by tensor and field of `Strided`
        self._wide_loads: set[str] = set()  # the tensors whose alignment matters
        self._lines: list[str] = []
        self._names, self._depth, self._in_pass = itertools.count(), 1, False
        self._place_program()
        if variant.resident:
            self._place_tile("0")
            self.open = TILE

    def text(self) -> str:
        self.emit()
        sharing = _SHARING if self.variant.shared else ()
        head = _HEAD.format(
            parameters=", ".join(
                [*self.pointers.values(), *self.strides.values(), *_SIZES, *sharing]
            ),
            loose=[name for name in (*_SIZES, *sharing) if name not in ("columns", "partials")],
            unaligned=[x for name, x in self.pointers.items() if name not in self._wide_loads],
        )
        return head + "".join(self._lines)

    def _line(self, code: str) -> None:
        self._lines.append(f"{'    ' * self._depth}{code}\n")

    def _named(self, code: str, bits: int, axes: Axes) -> Value:
        name = f"v{next(self._names)}"
        self._line(f"{name} = {code}")
        return Value(name, bits, axes)

    def _place_program(self) -> None:
        self._line("group, split = tl.program_id(0), tl.program_id(1)")
        if self.variant.by_setting:  # Neighbouring programs read the same rows, from the cache.
            self._line("group, setting = group // settings, (group % settings).to(tl.int64)")
        self._line(f"row = group.to(tl.int64) * ROWS + {_along(_ROW_AXIS, 'ROWS')}")
        self._line("has_row, copy = row < rows, (group % copies).to(tl.int64)")
        self._line(f"lane = {_along(_CHUNK_AXIS, 'CHUNKS')} * LANES + {_along(2, 'LANES')}")
        if self.variant.shared:
            self._line("turn, slot = 0, tl.program_id(0).to(tl.int64) * slots")

    def _place_tile(self, first: str) -> None:
        self._line(f"column = ({first} + lane).to(tl.int64)")
        self._line("has_column = column < columns")

    def _inside_the_data(self, axes: Axes) -> list[str]:
        """The conditions under which an element that varies along these axes is not padding."""
        has_column = COLUMN in axes and not self.variant.whole
        return ["has_row"] * (ROW in axes) + ["has_column"] * has_column

    def _takes_effect(self, axes: Axes) -> list[str]:
        """The conditions for a write. Between two passes, only one launch may make it."""
        between_passes = self.variant.shared and not self._in_pass
        return self._inside_the_data(axes) + ["(turn >= known) & (turn <= until)"] * between_passes

    def _padded(self, code: str, axes: Axes, padding: str) -> str:
        conditions = self._inside_the_data(axes)
        return f"tl.where({_all(conditions)}, {code}, {padding})" if conditions else code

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
        templates = _NARROW_TEMPLATES if operands[-1].bits == 32 else _TEMPLATES
        code = templates[op].format(*(operand.code for operand in operands))
        axes = NONE.union(*(operand.axes for operand in operands))
        if op in BOOLEAN and not axes:
            code = f"tl.where({code}, 1, 0) != 0"  # The interpreter would broadcast it as a float.
        return self._named(code, 1 if op in BOOLEAN else operands[-1].bits, axes)

    # Memory

    def _stride(self, tensor: str, name: str) -> str:
        return self.strides.setdefault((tensor, name), f"{name}_{len(self.strides)}")

    def _address(self, tensor: str, **indices: str | int) -> str:
        terms = [self.pointers.setdefault(tensor, f"tensor_{len(self.pointers)}")]
        if self.variant.by_setting:
            indices = {"setting": "setting", **indices}
        for name, index in indices.items():
            if name == "column" and self.formats[tensor].dense:
                terms.append(str(index))
            elif index:
                wide = f"tl.full((), {index}, tl.int64)" if isinstance(index, int) else index
                terms.append(f"{wide} * {self._stride(tensor, name)}")
        return " + ".join(terms)

    def _locate(self, place: Place, axes: Axes, **indices: str) -> str:
        self._wide_loads |= {place.tensor} if COLUMN in axes else set()
        at = {axis: axis for axis in (ROW, COLUMN) if axis in axes} | indices
        return self._address(place.tensor, level=place.level, task=place.task, **at)

    def _read(self, tensor: str, address: str, conditions: list[str], axes: Axes) -> Value:
        bits = max(32, 8 * self.formats[tensor].dtype.itemsize)
        mask = f", {_all(conditions)}, 0.0" if conditions else ""
        return self._named(f"tl.load({address}{mask}).to({_TYPES[bits]})", bits, axes)

    def load(self, place: Place, axes: Axes) -> Value:
        return self._read(
            place.tensor, self._locate(place, axes), self._inside_the_data(axes), axes
        )

    def load_if(self, condition: Value, place: Place) -> Value:
        conditions = [*self._inside_the_data(TILE), condition.code]
        return self._read(place.tensor, self._locate(place, TILE), conditions, TILE)

    def store(self, place: Place, value: Value, axes: Axes) -> None:
        code, mask = self._spread(value, axes), _all(self._takes_effect(axes))
        if axes == {ROW}:
            # A sum of one term keeps Triton from repeating the row's arithmetic for each store.
            code = f"tl.sum({code}, 2, keep_dims=True)"
        self._line(f"tl.store({self._locate(place, axes)}, {code}, {mask})")

    def _add(self, address: str, terms: str, axes: Axes) -> None:
        # Programs that share a row each have all of the row's own values.
        mask = _all(self._takes_effect(axes) + ["(split == 0)"] * (COLUMN not in axes))
        self._line(f"tl.atomic_add({address}, {terms}.to(tl.float64), {mask}, sem='relaxed')")

    def add(self, place: Place, value: Value, axes: Axes) -> None:
        terms = f"{self._padded(self._spread(value, axes), axes, '0.0')}.to(tl.float64)"
        along = f", {_ROW_AXIS}, keep_dims=True" if COLUMN in axes else ""
        self._add(self._locate(place, axes, row="copy"), f"tl.sum({terms}{along})", axes - {ROW})

    def _entry(self, table: str, index: Value, **indices: str) -> str:
        """The address of an entry, whose terms are adjacent."""
        known = f"({index.code} >= 0) & ({index.code} < {self._stride(table, 'entries')})"
        entry = f"tl.where({known}, {index.code}, 0.0).to(tl.int32).to(tl.int64)"
        first = f"{entry} * {self.formats[table].terms}"
        return self._named(self._address(table, **indices, column=first), 64, index.axes).code

    def gather(self, table: str, index: Value) -> list[Value]:
        entry, (dtype, _, terms) = self._entry(table, index), self.formats[table]
        if terms < 4 or not index.axes or torch.version.hip or triton.knobs.runtime.interpret:
            return [self._read(table, f"{entry} + {k}", [], index.axes) for k in range(terms)]
        fours = [self._named(f"four_terms({entry} + {k})", 0, NONE) for k in range(0, terms, 4)]
        bits = 8 * dtype.itemsize
        return [Value(f"{four.code}[{k}]", bits, index.axes) for four in fours for k in range(4)]

    def scatter(self, table: str, index: Value, terms: Sequence[Value]) -> None:
        entry = self._entry(table, index, row="copy")
        for k, term in enumerate(terms):
            self._add(f"{entry} + {k}", self._spread(term, index.axes), index.axes)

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
        holds = _all([condition.code, *self._inside_the_data(condition.axes)])
        return self._named(f"tl.max(({holds}).to(tl.int32)) > 0", 1, NONE)

    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        def goes_on() -> Value:
            holds = condition()
            in_reach = self.variant.shared and not self._in_pass
            return self._named(f"{holds.code} & (turn <= until)", 1, NONE) if in_reach else holds

        going = self.variable(goes_on(), NONE)
        self._line(f"while {going.code}:")
        self._depth += 1
        yield
        self.write(going, goes_on())
        self._depth -= 1

    def columns(self) -> Iterator[None]:
        self.passes.append(self._depth - 1)
        start = "split.to(tl.int64) * (CHUNKS * LANES)"
        if self.variant.shared:
            start = f"tl.where({_all(self._takes_effect(NONE))}, {start}, columns)"
        first = self._named(start, 64, NONE).code
        self._line(f"while {first} < columns:")
        self._depth, self._in_pass = self._depth + 1, True
        self._place_tile(first)
        yield
        self._line(f"{first} += tl.num_programs(1) * (CHUNKS * LANES)")
        self._depth, self._in_pass = self._depth - 1, False
        if self.stage.scratch:
            self._line("tl.debug_barrier()")
        if self.variant.shared:
            self._line("turn += 1")

    def running(self, op: str) -> Value:
        shape = _shape(rows="ROWS", lanes="LANES")
        return self._named(f"tl.full({shape}, float('{IDENTITY[op]}'), tl.float64)", 64, TILE)

    def _folded(self, op: str, terms: Value) -> str:
        padding = self.constant(IDENTITY[op], terms.bits).code
        counted = self._padded(self._spread(terms, TILE), frozenset({COLUMN}), padding)
        return f"tl.{op}({counted}, {_CHUNK_AXIS}, keep_dims=True)"

    def include(self, op: str, running: Value, terms: Value) -> None:
        template = "{0} + {1}" if op == "sum" else "tl.maximum({0}, {1})"
        folded = f"{self._folded(op, terms)}.to(tl.float64)"
        self._line(f"{running.code} = {template.format(running.code, folded)}")

    def total(self, op: str, running: Value) -> Value:
        whole = f"tl.{op}({running.code}, 2, keep_dims=True)"
        self.totals += 1
        if not self.variant.shared:
            return self._row_value(whole, 64)
        where = "partials + slot * parts, parts, turn - 1, known, until"
        total = self._row_value(f"across_launches({whole}, {where}, {op == 'max'})", 64)
        self._line("slot += 1")
        return total

    def collapse(self, op: str, terms: Value, steers: bool = False) -> Value:
        folded, bits = self._folded(op, terms), terms.bits
        if op == "sum" and not steers:
            folded, bits = f"{folded}.to(tl.float64)", 64
        return self._row_value(f"tl.{op}({folded}, 2, keep_dims=True)", bits)

    def _row_value(self, code: str, bits: int) -> Value:
        """A stage without rows runs as one row, whose sums are scalars."""
        if ROW in self.stage.axes:
            return self._named(code, bits, frozenset({ROW}))
        return self._named(f"tl.sum({code})", bits, NONE)


def _all(conditions: Sequence[str]) -> str:
    return " & ".join(conditions) or "None"
