"""A stage as LLVM assembly, with explicit vectors along the columns, or the rows if it has none.

The function is stage(arguments, first row, end row, copy). `arguments` holds the rows, the
columns, the caller's number, and then the address and strides of each tensor in `tensors`.
"""

import ctypes
import itertools
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from torchbounds.kernels.tracing.emitter import Emitter
from torchbounds.kernels.tracing.graph import COLUMN, ROW, Axes, Place
from torchbounds.kernels.tracing.instructions import IDENTITY, NONE, Format, Strided, Value
from torchbounds.kernels.tracing.stages import Stage, cost

_SCALARS = {1: "i1", 32: "float", 64: "double"}
_STORED = {
    torch.float64: ("double", 64),
    torch.float32: ("float", 32),
    torch.float16: ("half", 32),
    torch.bfloat16: ("i16", 32),
}
_SUFFIXES = {"double": "f64", "float": "f32", "half": "f16", "i16": "i16", "i1": "i1"}
# `contract` is the only liberty: a NaN must reach the result, and the order of sums matters.
_BINARY = {
    "+": "fadd contract",
    "-": "fsub contract",
    "*": "fmul contract",
    "/": "fdiv",
    "<": "fcmp olt",
    "<=": "fcmp ole",
    "==": "fcmp oeq",
    "!=": "fcmp une",
    "and": "and",
    "or": "or",
}
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "floor": "floor", "fma": "fmuladd"}
_MANTISSA, _BIAS = {32: 23, 64: 52}, {32: 127, 64: 1023}
_READ_AHEAD = 4096  # bytes: the hardware stops guessing at each page's end
_SHORT = 150  # A loop of fewer instructions is written twice, so that most steps need no mask.


class LlvmCode(Emitter):
    def __init__(self, stage: Stage, formats: Mapping[str, Format], narrow: bool) -> None:
        super().__init__(stage, formats, narrow)
        self.lane_axis = COLUMN if COLUMN in stage.axes else ROW
        self.width = 16 if narrow or self.lane_axis == ROW else 8
        self.tensors: list[str] = []
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._declared: set[str] = set()
        self._names = itertools.count()
        self._arguments: dict[int, str] = {}
        self._at: dict[str, str] = {}
        self._mask: str | None = None

    def text(self) -> str:
        if self.lane_axis == ROW:
            for _ in self._vectors(ROW, "%first", "%end", twice=False):
                self.emit()
        else:
            for _ in self._count(ROW, self._counter("%first"), "%end", 1):
                self.emit()
        head = "define void @stage(ptr %arguments, i64 %first, i64 %end, i64 %copy) {"
        return "\n".join([*self._declared, head, *self._entry, *self._lines, "ret void", "}"])

    # Plain instructions

    def _do(self, instruction: str, lines: list[str] | None = None) -> str:
        name = f"%v{next(self._names)}"
        (self._lines if lines is None else lines).append(f"{name} = {instruction}")
        return name

    def _call(self, result: str, function: str, *arguments: tuple[str, str]) -> str:
        self._declared.add(
            f"declare {result} @llvm.{function}({', '.join(t for t, _ in arguments)})"
        )
        call = f"call {result} @llvm.{function}({', '.join(map(' '.join, arguments))})"
        if result != "void":
            return self._do(call)
        self._lines.append(call)
        return ""

    def _of(self, scalar: str, axes: Axes | None = None) -> str:
        return f"<{self.width} x {scalar}>" if axes is None or self.lane_axis in axes else scalar

    def _type(self, value: Value) -> str:
        return self._of(_SCALARS[value.bits], value.axes)

    def _suffix(self, scalar: str, axes: Axes | None = None) -> str:
        return f"v{self.width}" * (self._of(scalar, axes) != scalar) + _SUFFIXES[scalar]

    def _shuffle(self, kind: str, one: str, other: str, lanes: Sequence[int]) -> str:
        order = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return self._do(f"shufflevector {kind} {one}, {kind} {other}, {order}")

    def _splat(self, scalar: str, code: str) -> str:
        first = self._do(f"insertelement {self._of(scalar)} undef, {scalar} {code}, i32 0")
        return self._shuffle(self._of(scalar), first, "undef", [0] * self.width)

    def _spread(self, value: Value, axes: Axes) -> Value:
        grows = self.lane_axis in axes - value.axes
        code = self._splat(_SCALARS[value.bits], value.code) if grows else value.code
        return Value(code, value.bits, value.axes | axes)

    def _lanes(self, first: str) -> str:
        steps = ", ".join(f"i64 {lane}" for lane in range(self.width))
        return self._do(f"add {self._of('i64')} {self._splat('i64', first)}, <{steps}>")

    # Arithmetic

    def constant(self, value: float, bits: int) -> Value:
        rounded = ctypes.c_float(value).value if bits == 32 else value
        return Value("0x" + struct.pack(">d", rounded).hex(), bits, NONE)

    def index(self, kind: str, which: str) -> Value:
        axes = frozenset({which}) if kind == "position" else NONE
        if kind == "position":
            whole = self._lanes(self._at[which]) if which == self.lane_axis else self._at[which]
        else:
            whole = self._argument({ROW: 0, COLUMN: 1}[which] if kind == "size" else 2)
        code = self._do(f"sitofp {self._of('i64', axes)} {whole} to {self._of('double', axes)}")
        return Value(code, 64, axes)

    def cast(self, value: Value, bits: int) -> Value:
        if bits == value.bits:
            return value
        how, kind = "fpext" if bits == 64 else "fptrunc", self._of(_SCALARS[bits], value.axes)
        return Value(
            self._do(f"{how} {self._type(value)} {value.code} to {kind}"), bits, value.axes
        )

    def operate(self, op: str, *operands: Value) -> Value:
        axes = NONE.union(*(operand.axes for operand in operands))
        values = [self._spread(operand, axes) for operand in operands]
        kind, bits, first = self._type(values[-1]), values[-1].bits, values[0].code
        typed = [(self._type(value), value.code) for value in values]
        if op in _BINARY:
            code = self._do(f"{_BINARY[op]} {kind} {first}, {values[1].code}")
            return Value(code, 1 if "cmp" in _BINARY[op] else bits, axes)
        if op in _INTRINSICS:
            code = self._call(
                kind, f"{_INTRINSICS[op]}.{self._suffix(_SCALARS[bits], axes)}", *typed
            )
        elif op == "where":
            code = self._do(f"select {', '.join(map(' '.join, typed))}")
        elif op == "not":
            code = self._do(f"icmp eq {kind} {first}, zeroinitializer")
        elif op == "neg":
            code = self._do(f"fneg {kind} {first}")
        else:
            return self._on_bits(op, values[0])
        return Value(code, bits, axes)

    def _on_bits(self, op: str, value: Value) -> Value:
        """`exponent` and `power_of_two`. Adding 2^mantissa puts a whole number in the low bits."""
        bits, kind, whole = value.bits, self._type(value), self._of(f"i{value.bits}", value.axes)
        shift = str(_MANTISSA[bits])
        shift = self._splat(f"i{bits}", shift) if self.lane_axis in value.axes else shift
        big, biased = (self.constant(2 ** _MANTISSA[bits] + x, bits) for x in (0, _BIAS[bits]))

        def as_bits(number: Value) -> str:
            return self._do(f"bitcast {kind} {self._spread(number, value.axes).code} to {whole}")

        def as_number(code: str) -> Value:
            return value._replace(code=self._do(f"bitcast {whole} {code} to {kind}"))

        if op == "power_of_two":
            low = as_bits(self.operate("+", value, biased))
            return as_number(self._do(f"shl {whole} {low}, {shift}"))
        low = self._do(f"lshr {whole} {as_bits(value)}, {shift}")
        return self.operate("-", as_number(self._do(f"or {whole} {low}, {as_bits(big)}")), biased)

    # Memory

    def _argument(self, position: int) -> str:
        if position not in self._arguments:
            at = self._do(f"getelementptr i64, ptr %arguments, i64 {position}", self._entry)
            self._arguments[position] = self._do(f"load i64, ptr {at}", self._entry)
        return self._arguments[position]

    def _field(self, tensor: str, name: str) -> str:
        if tensor not in self.tensors:
            self.tensors.append(tensor)
        fields = Strided._fields
        return self._argument(3 + len(fields) * self.tensors.index(tensor) + fields.index(name))

    def _address(self, tensor: str, **indices: str | int) -> str:
        address = self._do(f"inttoptr i64 {self._field(tensor, 'tensor')} to ptr")
        for name, index in indices.items():
            unit = name == "column" and self.formats[tensor].dense
            offset = index if unit else self._do(f"mul i64 {index}, {self._field(tensor, name)}")
            scalar = _STORED[self.formats[tensor].dtype][0]
            address = self._do(f"getelementptr {scalar}, ptr {address}, i64 {offset}")
        return address

    def _locate(self, place: Place, axes: Axes, own_copy: bool = False) -> str:
        at = {str(axis): self._at[str(axis)] for axis in axes}
        at |= {ROW: "%copy"} if own_copy or place.tensor.endswith("scratch") else {}
        return self._address(place.tensor, level=place.level, task=place.task, **at)

    def _access(self, tensor: str, address: str, axes: Axes, stored: str | None = None) -> str:
        """Load from an address, or store there."""
        scalar = _STORED[self.formats[tensor].dtype][0]
        kind = self._of(scalar, axes)
        if kind == scalar:
            return self._plain(kind, address, stored)
        if self.lane_axis == COLUMN and self.formats[tensor].dense:
            return self._dense(scalar, address, stored)
        # Rows are most often adjacent, which only the running kernel knows.
        stride, result = (
            self._field(tensor, self.lane_axis),
            self._do(f"alloca {kind}", self._entry),
        )
        for adjacent in self._branches(self._do(f"icmp eq i64 {stride}, 1")):
            code = (self._dense if adjacent else self._apart)(scalar, address, stored, stride)
            if stored is None:
                self._plain(kind, result, code)
        return self._plain(kind, result, None)

    def _plain(self, kind: str, address: str, stored: str | None) -> str:
        if stored is None:
            return self._do(f"load {kind}, ptr {address}, align 1")
        self._lines.append(f"store {kind} {stored}, ptr {address}, align 1")
        return ""

    def _dense(self, scalar: str, address: str, stored: str | None, stride: str = "1") -> str:
        if self._mask is None:
            return self._plain(self._of(scalar), address, stored)
        name = f"{'load' if stored is None else 'store'}.{self._suffix(scalar)}.p0"
        return self._masked(name, scalar, ("ptr", address), stored)

    def _apart(self, scalar: str, address: str, stored: str | None, stride: str) -> str:
        steps = self._do(f"mul {self._of('i64')} {self._lanes('0')}, {self._splat('i64', stride)}")
        places = self._do(f"getelementptr {scalar}, ptr {address}, {self._of('i64')} {steps}")
        name = f"{'gather' if stored is None else 'scatter'}.{self._suffix(scalar)}.v{self.width}p0"
        return self._masked(name, scalar, (self._of("ptr"), places), stored)

    def _masked(self, name: str, scalar: str, where: tuple[str, str], stored: str | None) -> str:
        kind, mask = self._of(scalar), (self._of("i1"), self._mask or self._splat("i1", "true"))
        if stored is None:
            blank = kind, "zeroinitializer"
            return self._call(kind, f"masked.{name}", where, ("i32", "1"), mask, blank)
        return self._call("void", f"masked.{name}", (kind, stored), where, ("i32", "1"), mask)

    def _read_ahead(self, place: Place, address: str) -> None:
        loads = (x.detail for x in self.stage.nodes if x.op == "load")
        tasks = 1 + max((x.task for x in loads if x.tensor == place.tensor), default=0)
        if tasks > 1:  # Tasks are read side by side, but memory is fastest when asked in order.
            swept = self._do(f"mul i64 {self._at[COLUMN]}, {tasks}")
            column = self._do(f"add i64 {swept}, {place.task * self.width}")
            following = self._do(f"add i64 {self._at[ROW]}, 1")
            address = self._address(place.tensor, row=following, column=column)
        ahead = self._do(f"getelementptr i8, ptr {address}, i64 {_READ_AHEAD}")
        self._call("void", "prefetch.p0", ("ptr", ahead), *(("i32", x) for x in "031"))

    def load(self, place: Place, axes: Axes) -> Value:
        scalar, bits = _STORED[self.formats[place.tensor].dtype]
        address, single = self._locate(place, axes), self._of("float", axes)
        if axes == {ROW, COLUMN}:
            self._read_ahead(place, address)
        code = self._access(place.tensor, address, axes)
        if scalar == "half":
            code = self._do(f"fpext {self._of(scalar, axes)} {code} to {single}")
        elif scalar == "i16":
            halves = f"<{2 * self.width} x i16>"
            order = [x for lane in range(self.width) for x in (self.width, lane)]
            code = self._shuffle(self._of(scalar), code, "zeroinitializer", order)
            code = self._do(f"bitcast {halves} {code} to {single}")
        return Value(code, bits, axes)

    def store(self, place: Place, value: Value, axes: Axes) -> None:
        value = self._spread(self.cast(value, _STORED[self.formats[place.tensor].dtype][1]), axes)
        self._access(place.tensor, self._locate(place, axes), axes, value.code)

    def add(self, place: Place, value: Value, axes: Axes) -> None:
        value, kept = self.cast(value, 64), axes - {ROW}
        if self.lane_axis == ROW:
            value = self.collapse("sum", value)
        address = self._locate(place, kept, own_copy=True)
        before = Value(self._access(place.tensor, address, kept), 64, kept)
        self._access(place.tensor, address, kept, self.operate("+", before, value).code)

    # Tables. An entry's terms are adjacent, so each lane takes them in one load.

    def _entries(self, table: str, index: Value, **indices: str) -> list[str]:
        size = self._do(f"sitofp i64 {self._field(table, 'entries')} to {_SCALARS[index.bits]}")
        zero = self.constant(0, index.bits)
        for inside in ("<=", zero, index), ("<", index, Value(size, index.bits, NONE)):
            index = self.operate("where", self.operate(*inside), index, zero)
        index = self._spread(index, frozenset({self.lane_axis}))
        whole, first = self._of("i32"), self._address(table, **indices)
        places = self._do(f"alloca {whole}", self._entry)
        self._plain(whole, places, self._do(f"fptosi {self._type(index)} {index.code} to {whole}"))
        entry = f"[{self.formats[table].terms} x {_STORED[self.formats[table].dtype][0]}]"
        lanes = (self._do(f"getelementptr i32, ptr {places}, i64 {i}") for i in range(self.width))
        # Reading the indices back from memory spares the ports that the shuffles need.
        rows = (self._do(f"load volatile i32, ptr {lane}") for lane in lanes)
        return [self._do(f"getelementptr {entry}, ptr {first}, i32 {row}") for row in rows]

    def _dealt(self, scalar: str, vectors: list[str], inverse: bool = False) -> list[str]:
        """From each lane's terms in turn to each term's lanes, or back."""
        kind, width, half = self._of(scalar), self.width, len(vectors) // 2
        for _ in range(half.bit_length()):
            if inverse:
                pairs = zip(vectors[:half], vectors[half:], strict=True)
                zipped = [x for lane in range(width) for x in (lane, width + lane)]
                orders = zipped[:width], zipped[width:]
                vectors = [self._shuffle(kind, *pair, order) for pair in pairs for order in orders]
            else:
                vectors = [
                    self._shuffle(kind, vectors[i], vectors[i + 1], range(first, 2 * width, 2))
                    for first in (0, 1)
                    for i in range(0, len(vectors), 2)
                ]
        return vectors

    def gather(self, table: str, index: Value) -> list[Value]:
        (scalar, bits), terms = _STORED[self.formats[table].dtype], self.formats[table].terms
        size = min(terms, self.width)
        kind = f"<{size} x {scalar}>"
        parts = [
            self._plain(kind, self._do(f"getelementptr {kind}, ptr {entry}, i64 {part}"), None)
            for entry in self._entries(table, index)
            for part in range(terms // size)
        ]
        while size < self.width:
            kind, size = f"<{size} x {scalar}>", 2 * size
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [self._shuffle(kind, *pair, range(size)) for pair in pairs]
        if self.lane_axis not in index.axes:
            firsts = (
                f"extractelement {self._of(scalar)} {x}, i32 0" for x in self._dealt(scalar, parts)
            )
            return [Value(self._do(first), bits, index.axes) for first in firsts]
        return [Value(code, bits, index.axes) for code in self._dealt(scalar, parts)]

    def scatter(self, table: str, index: Value, terms: Sequence[Value]) -> None:
        zero, count, width = self.constant(0, 64), len(terms), self.width
        terms = [self._inside_only(self.cast(term, 64), zero, index.axes) for term in terms]
        vectors = self._dealt("double", [term.code for term in terms], inverse=True)
        kind = f"<{count} x double>"
        for lane, entry in enumerate(self._entries(table, index, row="%copy")):
            vector, first = divmod(lane * count, width)
            own = self._shuffle(
                self._of("double"), vectors[vector], "undef", range(first, first + count)
            )
            self._plain(
                kind, entry, self._do(f"fadd {kind} {self._plain(kind, entry, None)}, {own}")
            )

    # Variables and loops

    def variable(self, start: Value, axes: Axes) -> Value:
        made = Value(
            self._do(f"alloca {self._of(_SCALARS[start.bits], axes)}", self._entry),
            start.bits,
            axes,
        )
        self.write(made, start)
        return made

    def read(self, variable: Value) -> Value:
        return variable._replace(code=self._do(f"load {self._type(variable)}, ptr {variable.code}"))

    def write(self, variable: Value, value: Value) -> None:
        code = self._spread(value, variable.axes).code
        self._lines.append(f"store {self._type(variable)} {code}, ptr {variable.code}")

    def _inside_only(self, value: Value, padding: Value, axes: Axes) -> Value:
        """The value as a vector. One that is the same in every lane stands in the first alone."""
        lanes = frozenset({self.lane_axis})
        mask = self._mask
        if self.lane_axis not in axes:
            mask = self._do(f"icmp eq {self._of('i64')} {self._lanes('0')}, zeroinitializer")
        value = self._spread(value, lanes)
        return (
            value if mask is None else self.operate("where", Value(mask, 1, lanes), value, padding)
        )

    def any(self, condition: Value) -> Value:
        if self.lane_axis not in condition.axes:
            return Value(condition.code, 1, NONE)
        lanes = self._inside_only(condition, Value("false", 1, NONE), condition.axes).code
        packed = self._do(f"bitcast {self._of('i1')} {lanes} to i{self.width}")
        return Value(self._do(f"icmp ne i{self.width} {packed}, 0"), 1, NONE)

    def _labels(self, count: int) -> list[str]:
        return [f"b{next(self._names)}" for _ in range(count)]

    def _branches(self, condition: str) -> Iterator[bool]:
        yes, no, after = self._labels(3)
        self._lines += [f"br i1 {condition}, label %{yes}, label %{no}", f"{yes}:"]
        yield True
        self._lines += [f"br label %{after}", f"{no}:"]
        yield False
        self._lines += [f"br label %{after}", f"{after}:"]

    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        head, body, after = self._labels(3)
        self._lines += [f"br label %{head}", f"{head}:"]
        holds = condition().code
        self._lines += [f"br i1 {holds}, label %{body}, label %{after}", f"{body}:"]
        yield
        self._lines += [f"br label %{head}", f"{after}:"]

    def _counter(self, first: str) -> str:
        counter = self._do("alloca i64", self._entry)
        self._plain("i64", counter, first)
        return counter

    def _count(self, axis: str, counter: str, end: str, step: int) -> Iterator[None]:
        def unfinished() -> Value:
            self._at[axis] = self._plain("i64", counter, None)
            return Value(self._do(f"icmp slt i64 {self._at[axis]}, {end}"), 1, NONE)

        for _ in self.repeat(unfinished):
            yield
            self._plain("i64", counter, self._do(f"add i64 {self._at[axis]}, {step}"))

    def _vectors(self, axis: str, first: str, end: str, twice: bool) -> Iterator[None]:
        counter = self._counter(first)
        if twice:
            yield from self._count(
                axis, counter, self._do(f"sub i64 {end}, {self.width - 1}"), self.width
            )
        for _ in self._count(axis, counter, end, self.width):
            left = self._call(
                "i64",
                "smin.i64",
                ("i64", self._do(f"sub i64 {end}, {self._at[axis]}")),
                ("i64", str(self.width)),
            )
            limit = self._splat("i32", self._do(f"trunc i64 {left} to i32"))
            steps = ", ".join(f"i32 {lane}" for lane in range(self.width))
            self._mask = self._do(f"icmp slt {self._of('i32')} <{steps}>, {limit}")
            yield
            self._mask = None

    def columns(self) -> Iterator[None]:
        short = cost(x for x in self.stage.nodes if COLUMN in x.axes) < _SHORT
        return self._vectors(COLUMN, "0", self._argument(1), twice=short)

    def running(self, op: str) -> Value:
        return self.variable(self.constant(IDENTITY[op], 64), frozenset({self.lane_axis}))

    def _combined(self, op: str, one: Value, other: Value) -> Value:
        if op == "sum":
            return self.operate("+", one, other)
        return self.operate("where", self.operate("<", one, other), other, one)

    def include(self, op: str, running: Value, terms: Value) -> None:
        padding = self.constant(IDENTITY[op], terms.bits)
        terms = self.cast(self._inside_only(terms, padding, running.axes), 64)
        self.write(running, self._combined(op, self.read(running), terms))

    def total(self, op: str, running: Value) -> Value:
        lanes, kind = self.read(running), self._of("double")
        for power in reversed(range(self.width.bit_length() - 1)):
            order = [lane ^ 2**power for lane in range(self.width)]
            swapped = lanes._replace(code=self._shuffle(kind, lanes.code, "undef", order))
            lanes = self._combined(op, lanes, swapped)
        return Value(self._do(f"extractelement {kind} {lanes.code}, i32 0"), 64, NONE)
