"""A stage as LLVM assembly, with explicit vectors along the columns, or the rows if it has none.

The function is stage(arguments, first row, end row, copy). `arguments` holds the rows, the
columns, the caller's number, and then the address and strides of each tensor in `tensors`.
"""

from collections.abc import Sequence

import torch

from torchbounds.kernels.cpu.llvm_vectors import SCALARS, LlvmVectors
from torchbounds.kernels.tracing.graph import COLUMN, ROW, Axes, Place
from torchbounds.kernels.tracing.instructions import NONE, Strided, Value

_STORED = {
    torch.float64: ("double", 64),
    torch.float32: ("float", 32),
    torch.float16: ("half", 32),
    torch.bfloat16: ("i16", 32),
}
_READ_AHEAD = 4096  # bytes: the hardware stops guessing at each page's end


class LlvmCode(LlvmVectors):
    def text(self) -> str:
        if self.lane_axis == ROW:
            for _ in self._vectors(ROW, "%first", "%end", twice=False):
                self.emit()
        else:
            for _ in self._count(ROW, self._counter("%first"), "%end", 1):
                self.emit()
        head = "define void @stage(ptr %arguments, i64 %first, i64 %end, i64 %copy) {"
        return "\n".join(
            [*sorted(self._declared), head, *self._entry, *self._lines, "ret void", "}"]
        )

    # Memory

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
        at = {str(axis): self._at[str(axis)] for axis in sorted(axes, key=str)}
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
        size = self._do(f"sitofp i64 {self._field(table, 'entries')} to {SCALARS[index.bits]}")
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
