"""Runs the PTX that Triton compiles for a real launch, on CPU tensors, with NumPy.

    with ptx_emulator.emulating(arch=90, ulps=-2) as launches:
        bound = tb.regret_bound(prior, theta, design)   # the CUDA route, tiles and all

TRITON_INTERPRET must not be set. All threads of a grid form one vector, and those at the same
place move together. It raises on an access that is out of bounds or misaligned, and on a barrier
or shuffle that can never complete. `ulps` pushes each approximate float32 instruction that far
from the truth, in units of 2⁻²³. `lead` lets the odd (1) or even (0) warps run ahead: try both to
expose a missing barrier. It does not model ptxas, caches or weak memory ordering.
"""

import ctypes
import functools
import operator
import re

import numpy as np
import torch

from scripts.gpu.pretend_card import H100_PROCESSORS, compiling_launches

TYPES = {"pred": np.dtype(bool), "bf16": np.dtype("u2")} | {
    f"{kind}{8 * size}": np.dtype(f"{code}{size}")
    for kind, code in zip("busf", "uuif", strict=True)
    for size in (1, 2, 4, 8)
    if (kind, size) != ("f", 1)
}
U32, BOOL = TYPES["u32"], TYPES["pred"]
COMPARE = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
COMPARE |= {"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge}
ROUND = {"rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil, "rni": np.rint}
PLAIN = {
    "mov": lambda a: a, "add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative,
    "abs": np.abs, "min": np.fmin, "max": np.fmax, "and": np.bitwise_and, "or": np.bitwise_or,
    "xor": np.bitwise_xor, "not": np.invert, "rem": np.fmod, "mad": lambda a, b, c: a * b + c,
    "sqrt": np.sqrt, "rcp": np.reciprocal, "rsqrt": lambda a: 1 / np.sqrt(a), "ex2": np.exp2,
    "lg2": np.log2, "copysign": lambda a, b: np.copysign(b, a),
}  # fmt: skip
WAITS = {"bar": 0, "shfl": 32, "redux": 32, "ldmatrix": 32, "stmatrix": 32}  # 0 is a whole block


@functools.cache
def parse(ptx):
    """Straight runs of (guard, opcode's parts, operands, source line), and the labels' runs."""
    body = re.sub(r"//.*", "", ptx[ptx.index(".entry") :])
    body = body[body.index("{") + 1 : body.index("$L__func_end")]
    body = re.sub(r"\.loc\s+(\d+) (\d+).*", r".loc \1 \2;", body)
    runs, labels, line = [[]], {}, 0
    for text in re.sub(r"(\$\w+):", r"\1:;", body).split(";"):
        text = text.lstrip("{} \t\n").strip()
        if text.startswith(".loc 1 "):
            line = int(text.split()[2])
        elif text.startswith("$L__BB"):
            labels[text[:-1]] = len(runs)
            runs.append([])
        elif text and text[0] not in ".$":
            guard, opcode, rest = re.fullmatch(r"(?:@(\S+)\s+)?(\S+)\s*(.*)", text, re.S).groups()
            parts = opcode.split(".")
            operands = re.findall(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+", rest)
            runs += [[]] * (parts[0] in WAITS)
            runs[-1].append((guard, parts, operands, line))
            runs += [[]] * (parts[0] in ("bra", "ret", "bar"))
    return runs, labels


def flushed(x):
    return np.where(abs(x) < np.finfo(x.dtype).tiny, x * 0, x)


def listed(operand):
    return re.findall(r"[^,\s{}]+", operand)


class Grid:
    def __init__(self, compiled, grid, arguments, ulps=0, lead=None):
        self.runs, self.labels = parse(compiled.asm["ptx"])
        self.ulps, self.lead, self.arguments = ulps, lead, arguments
        self.threads, (nx, ny, *_) = 32 * compiled.metadata.num_warps, (*grid, 1)
        self.every = np.arange(nx * ny * self.threads)
        block, tid = np.divmod(self.every, self.threads)
        ids = {"%tid.x": tid, "%ctaid.x": block % nx, "%ctaid.y": block // nx, "%laneid": tid % 32}
        ids |= {"%nctaid.x": nx + 0 * tid, "%nctaid.y": ny + 0 * tid, "global_smem": 0 * tid}
        self.registers = {name: value.astype(U32) for name, value in ids.items()}
        self.room = -(-compiled.metadata.shared // 16) * 16
        self.shared, self.base = np.full(nx * ny * self.room, 255, "u1"), block * self.room
        storages = [x.untyped_storage() for x in arguments if torch.is_tensor(x)]
        self.regions = [(x.data_ptr(), x.nbytes()) for x in storages]

    def run(self):
        at, end = np.zeros(len(self.every), int), len(self.runs)
        first = self.every // 32 % 2 == self.lead
        while True:
            ready = [(i, self.arrived(i, at == i)) for i in np.unique(at) if i < end]
            if not ready:
                return
            if not (ready := [(i, mask) for i, mask in ready if mask.any()]):
                raise RuntimeError("threads wait for each other at different places")
            index, mask = ([(i, m) for i, m in ready if (m & first).any()] or ready)[0]
            if (mask & first).any() and not any(x[1][0] == "bar" for x in self.runs[index]):
                mask = mask & first
            at[mask] = index + 1
            whole = None if mask.all() else mask
            for guard, parts, operands, _ in self.runs[index]:
                self.mask = whole if guard is None else mask & self.get(guard, BOOL)
                if parts[0] in ("bra", "ret"):
                    target = self.labels[operands[0]] if operands else end
                    at[mask if guard is None else self.mask] = target
                elif parts[0] not in ("bar", "membar", "fence"):
                    self.execute(parts, operands)

    def arrived(self, index, mask):
        run = self.runs[index]
        if not run or (op := run[0][1])[0] not in WAITS:
            return mask
        size = 32 if "warp" in op else WAITS[op[0]] or self.threads
        return mask.reshape(-1, size).all(1).repeat(size)

    # Registers

    def get(self, name, dtype):
        if (value := self.registers.get(name)) is not None:
            if value.itemsize != dtype.itemsize:
                value = value.view(f"u{value.itemsize}").astype(f"u{dtype.itemsize}")
            return value.view(dtype)
        if name[0] == "!":
            return ~self.get(name[1:], dtype)
        if name[:2] in ("0f", "0d", "0F", "0D"):
            bits = int(name[2:], 16)
        else:  # An undefined register holds a NaN.
            bits = int(name.rstrip("U"), 0) if name[0] in "-0123456789" else -1
        if dtype == BOOL:
            return np.full(len(self.every), bits != 0)
        size = dtype.itemsize
        return np.full(len(self.every), bits % 256**size, f"u{size}").view(dtype)

    def put(self, name, value):
        if self.mask is not None:
            value = np.where(self.mask, value, self.get(name, value.dtype))
        self.registers[name] = value

    def put_widened(self, name, value):
        size = {"%rd": 8, "%rs": 2}.get(name[:3], 4)
        narrow = value.dtype.kind != "f" and value.itemsize < size and name[:2] == "%r"
        self.put(name, value.astype(f"{value.dtype.kind}{size}") if narrow else value)

    # Memory

    def locate(self, parts, operand, dtype, count):
        """The memory as an array of this type, the active threads, and the index of each."""
        name, *offsets = operand.strip("[] ").replace(" ", "").split("+")
        shared = any(part.startswith("shared") for part in parts)
        active = self.every if self.mask is None else np.flatnonzero(self.mask)
        address = self.get(name, TYPES["s32" if shared else "s64"])[active].astype(int)
        address += sum(int(x, 0) for x in offsets)
        if not len(active):
            return np.zeros(0, dtype), active, address
        start, size = (0, self.room) if shared else next(
            (x for x in self.regions if 0 <= address[0] - x[0] < x[1]), (0, 0)
        )  # fmt: skip
        width = dtype.itemsize * count
        if address.min() < start or address.max() + width > start + size:
            raise IndexError(f"{'.'.join(parts)} {operand} is out of bounds")
        if (address % width).any():
            raise IndexError(f"{'.'.join(parts)} {operand} is misaligned")
        if shared:
            return self.shared.view(dtype), active, (address + self.base[active]) // dtype.itemsize
        memory = (ctypes.c_char * size).from_address(start)
        memory = np.frombuffer(memory, dtype, size // dtype.itemsize)
        return memory, active, (address - start) // dtype.itemsize

    def scattered(self, active, values):
        whole = np.zeros(len(self.every), values.dtype)
        whole[active] = values
        return whole

    def do_ld(self, parts, types, target, address):
        if "param" in parts:
            value = self.arguments[int(re.search(r"_(\d+)\]", address)[1])]
            value = value.data_ptr() if torch.is_tensor(value) else value
            value = np.float32(value).view(U32) if isinstance(value, float) else value
            return self.put_widened(target, self.get(str(value), types[0]))
        memory, active, index = self.locate(parts, address, types[0], len(listed(target)))
        for k, name in enumerate(listed(target)):
            self.put_widened(name, self.scattered(active, memory[index + k]))

    def do_st(self, parts, types, address, source):
        memory, active, index = self.locate(parts, address, types[0], len(listed(source)))
        for k, name in enumerate(listed(source)):
            memory[index + k] = self.get(name, types[0])[active]

    def do_atom(self, parts, types, target, address, source):
        assert "add" in parts, parts
        memory, active, index = self.locate(parts, address, types[0], 1)
        np.add.at(memory, index, self.get(source, types[0])[active])
        self.put(target, self.get("%undefined", types[0]))  # No kernel reads what was there.

    def matrices(self, parts, address, names):
        """For each register of ldmatrix or stmatrix, where each thread's word is."""
        assert self.mask is None or self.mask.reshape(-1, 32).all(1).sum() * 32 == self.mask.sum()
        assert "trans" not in parts, parts
        whole, lane = self.mask, self.every % 32
        self.mask = (lane < 8 * len(names)) & (True if whole is None else whole)
        memory, active, index = self.locate(parts, address, U32, 4)
        rows, self.mask = self.scattered(active, index), whole
        for k, name in enumerate(names):
            yield name, memory, rows[self.every - lane + 8 * k + lane // 4] + lane % 4

    def do_ldmatrix(self, parts, types, target, address):
        for name, memory, index in list(self.matrices(parts, address, listed(target))):
            self.put(name, memory[index])

    def do_stmatrix(self, parts, types, address, source):
        for name, memory, index in self.matrices(parts, address, listed(source)):
            active = self.every if self.mask is None else self.mask
            memory[index[active]] = self.get(name, U32)[active]

    # Between lanes

    def do_shfl(self, parts, types, target, source, which, clamp, members):
        assert clamp == "31", clamp
        lane, which = self.every % 32, self.get(which, U32) & 31
        other = {"bfly": lane ^ which, "idx": which}[parts[2]]
        self.put(target, self.get(source, U32)[self.every - lane + other])

    def do_redux(self, parts, types, target, source, members):
        own, members = self.get(source, types[0]), self.get(members, U32)
        counted = members[:, None] >> np.arange(32, dtype=U32) & 1 == 1
        warp = own.reshape(-1, 32).repeat(32, 0)
        others = np.where(counted, warp, own[:, None] * (parts[2] != "add"))
        self.put(target, PLAIN[parts[2]].reduce(others, 1, types[0]))

    # Arithmetic

    def execute(self, parts, operands):
        types = [TYPES[part] for part in parts[1:] if part in TYPES]
        if special := getattr(self, f"do_{parts[0]}", None):
            return special(parts, types, *operands)
        if parts[-1] == "s16x2":
            pairs = (self.get(name, U32).view("i2") for name in operands[1:])
            return self.put(operands[0], PLAIN[parts[0]](*pairs).view(U32))
        op, dtype = parts[0], types[0]
        if op == "mov" and "{" in operands[0] + operands[1]:
            return self.repack(dtype, *map(listed, operands))
        values = [self.get(name, dtype) for name in operands[1:]]
        if dtype.kind == "f" and op != "mov":
            return self.put(operands[0], self.on_floats(parts, values))
        if "wide" in parts or "hi" in parts:
            wide = np.dtype(f"{dtype.kind}{2 * dtype.itemsize}")
            found = values[0].astype(wide) * values[1]
            found = (found >> 8 * dtype.itemsize).astype(dtype) if "hi" in parts else found
            found = found + self.get(operands[3], found.dtype) if op == "mad" else found
        elif op == "div":
            found = (values[0] - np.fmod(*values)) // values[1]
        else:
            found = PLAIN[op](*values)
        self.put(operands[0], found)

    def on_floats(self, parts, values):
        assert not {"rz", "rm", "rp", "sat"} & set(parts), parts
        if "NaN" in parts:
            return {"min": np.minimum, "max": np.maximum}[parts[0]](*values)
        op, dtype, rough = parts[0], values[0].dtype, {"approx", "full"} & set(parts)
        values = list(map(flushed, values)) if "ftz" in parts else values
        if op == "fma" or rough:
            values = [x.astype(np.longdouble if dtype.itemsize == 8 else float) for x in values]
        found = (PLAIN | {"fma": PLAIN["mad"], "div": np.divide})[op](*values)
        if rough and dtype.itemsize == 4:
            found = found * (1 + self.ulps * 2.0**-23)
        found = found.astype(dtype, copy=False)
        if rough and dtype.itemsize == 8:  # Only the upper word is computed.
            found = (found.view("u8") >> 32 << 32).view(dtype)
        return flushed(found) if "ftz" in parts else found

    def repack(self, dtype, targets, sources):
        piece = np.dtype(f"u{dtype.itemsize // max(len(targets), len(sources))}")
        if len(sources) > 1:
            pieces = np.stack([self.get(x, piece) for x in sources], 1)
            return self.put(targets[0], pieces.view(dtype)[:, 0])
        pieces = np.ascontiguousarray(self.get(sources[0], dtype)).view(piece)
        for k, name in enumerate(targets):
            self.put(name, pieces[k :: len(targets)].copy())

    def do_setp(self, parts, types, target, *sources):
        a, b = (self.get(name, types[0]) for name in sources)
        a, b = (flushed(a), flushed(b)) if "ftz" in parts else (a, b)
        unordered, how = (a != a) | (b != b), parts[1]
        if how in ("nan", "num"):
            return self.put(target, unordered == (how == "nan"))
        self.put(target, np.where(unordered, how[2:] == "u", COMPARE[how[:2]](a, b)))

    def do_selp(self, parts, types, target, a, b, which):
        self.put(target, np.where(self.get(which, BOOL), *(self.get(x, types[0]) for x in (a, b))))

    def do_shl(self, parts, types, target, a, count):
        self.put(target, self.get(a, types[0]) << self.get(count, U32).astype(types[0]))

    def do_shr(self, parts, types, target, a, count):
        self.put(target, self.get(a, types[0]) >> self.get(count, U32).astype(types[0]))

    def do_bfe(self, parts, types, target, a, first, length):
        spare = 8 * types[0].itemsize - int(length)
        self.put(target, self.get(a, types[0]) << spare - int(first) >> spare)

    def do_prmt(self, parts, types, target, a, b, which):
        both = self.get(a, U32).astype("u8") | self.get(b, U32).astype("u8") << 32
        found = np.zeros_like(both)
        for k in range(4):
            pick = self.get(which, U32) >> 4 * k & 15
            byte = both >> 8 * (pick & 7) & 255
            found |= np.where(pick & 8, (byte >> 7) * 255, byte) << 8 * k
        self.put(target, found.astype(U32))

    def do_cvt(self, parts, types, target, source):
        value, to = self.get(source, types[1]), types[0]
        assert not {"bf16", "rz", "rm", "rp", "sat"} & set(parts[:-1]), parts
        if parts[-1] == "bf16":
            value = (value.astype(U32) << 16).view("f4")
        if "ftz" in parts and value.dtype == "f4":
            value = flushed(value)
        value = ROUND[parts[1]](value) if parts[1] in ROUND else value
        if value.dtype.kind == "f" and to.kind != "f":  # It saturates, and NaN has no one answer.
            limits = np.iinfo(to)
            blank = 0 if value.itemsize == to.itemsize == 4 else limits.min
            value = np.nan_to_num(value.astype(np.longdouble), nan=blank)
            value = value.clip(limits.min, limits.max)
        self.put_widened(target, value.astype(to))


def emulating(arch=90, processors=H100_PROCESSORS, ulps=0, lead=None):
    """Inside, torchbounds takes its CUDA route on CPU tensors, and runs the compiled kernels."""

    def emulate(launch):
        signature = launch.compiled.src.signature
        passed = [launch.given[name] for name, kind in signature.items() if kind != "constexpr"]
        with np.errstate(all="ignore"):
            Grid(launch.compiled, launch.grid, passed, ulps, lead).run()

    return compiling_launches(arch, processors, emulate)
