"""Arithmetic, variables and loops as LLVM assembly, on explicit vectors."""

import ctypes
import itertools
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence

from torchbounds.kernels.tracing.emitter import Emitter
from torchbounds.kernels.tracing.graph import COLUMN, ROW, Axes
from torchbounds.kernels.tracing.instructions import IDENTITY, NONE, Format, Value
from torchbounds.kernels.tracing.stages import Stage, cost

SCALARS = {1: "i1", 32: "float", 64: "double"}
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
_SHORT = 150  # A loop of fewer instructions is written twice, so that most steps need no mask.


class LlvmVectors(Emitter):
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
        return self._of(SCALARS[value.bits], value.axes)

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
        code = self._splat(SCALARS[value.bits], value.code) if grows else value.code
        return Value(code, value.bits, value.axes | axes)

    def _lanes(self, first: str) -> str:
        steps = ", ".join(f"i64 {lane}" for lane in range(self.width))
        return self._do(f"add {self._of('i64')} {self._splat('i64', first)}, <{steps}>")

    def _argument(self, position: int) -> str:
        if position not in self._arguments:
            at = self._do(f"getelementptr i64, ptr %arguments, i64 {position}", self._entry)
            self._arguments[position] = self._do(f"load i64, ptr {at}", self._entry)
        return self._arguments[position]

    def _plain(self, kind: str, address: str, stored: str | None) -> str:
        if stored is None:
            return self._do(f"load {kind}, ptr {address}, align 1")
        self._lines.append(f"store {kind} {stored}, ptr {address}, align 1")
        return ""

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
        how, kind = "fpext" if bits == 64 else "fptrunc", self._of(SCALARS[bits], value.axes)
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
                kind, f"{_INTRINSICS[op]}.{self._suffix(SCALARS[bits], axes)}", *typed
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

    # Variables and loops

    def variable(self, start: Value, axes: Axes) -> Value:
        made = Value(
            self._do(f"alloca {self._of(SCALARS[start.bits], axes)}", self._entry),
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
