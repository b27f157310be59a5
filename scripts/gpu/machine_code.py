"""What one thread of a compiled launch executes, counted from its disassembly."""

import ast
import collections
import math
import re
import subprocess
import tempfile
from typing import Any, NamedTuple

import torch
import triton

from scripts.gpu.pretend_card import Launch

_CACHE_BYTES = 2**25
_PIPES = {  # An instruction takes the first that matches.
    "cvt64": r"(F2F|I2F|F2I|FRND)\S*\.[FSU]64",
    "fp64": r"D(ADD|MUL|FMA|SETP|MNMX)",
    "fp32": r"F(ADD|MUL|FMA)|HFMA2|HADD2",
    "sfu": r"MUFU|F2I|I2F\b|FRND|F2F\b",
    "shfl": r"SHFL|REDUX|LDS|STS",  # and shared memory, which has the same path
    "local": r"LDL|STL",
    "load": r"LDG",
    "atomic": r"RED|ATOM",
    "bar": r"BAR",
    "int": r"I[A-Z]|VI|LOP|PLOP|SHF|LEA|SEL|FSEL|FSETP|FMNMX|MOV|PRMT|P2R|R2P",  # and selects
}


class Counts(NamedTuple):
    each: collections.Counter[str]  # one thread's instructions by pipe, and "all" of them
    threads: int  # in a program
    programs: int
    registers: int
    spilled: int  # bytes
    load_bits: int  # of the widest kind of load that carries most of the data
    bytes: int  # moved to or from memory
    waits: int  # round trips to memory, one after another
    tile: tuple[int, int, int]


def resources(compiled: Any) -> tuple[int, int]:
    """A thread's registers, and the bytes of stack that it spills to."""
    usage = _run_tool(compiled, triton.knobs.nvidia.cuobjdump.path, "-res-usage")
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0]
    return int(registers), int(stack)


def _run_tool(compiled: Any, *command: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        done = subprocess.run([*command, file.name], capture_output=True, text=True, check=True)
    return done.stdout


def _blocks(code: str) -> tuple[list[list[str]], dict[int, list[int]], dict[int, set[int]]]:
    """The kernel's basic blocks as lists of opcodes, where each leads, and its source lines."""
    blocks: list[list[str]] = [[]]
    jumps, labels, line = {}, {}, None
    lines = collections.defaultdict(set)
    for text in re.split(r"\n\$__internal", code)[0].splitlines():
        if source := re.match(r'\s*//## File "(.*?)", line (\d+)', text):
            line = int(source[2]) if "torchbounds stage" in source[1] else None
        elif text.startswith(".L_x"):
            labels[text.rstrip(":")] = len(blocks)
            blocks.append([])
        elif instruction := re.match(r"\s*/\*\w+\*/\s+(@\S+\s+)?(\S+)(.*);", text):
            guard, op, rest = instruction.groups()
            blocks[-1].append(op)
            lines[len(blocks) - 1] |= {line} - {None}
            if op.startswith(("BRA", "EXIT")) or (op.startswith("CALL") and ".L_x" in rest):
                target = None if op.startswith("BRA.DIV") else re.search(r"\.L_x_\d+", rest)
                jumps[len(blocks) - 1] = target and target[0], bool(guard) or "," in rest
                blocks.append([])
    following = {}
    for i in range(len(blocks)):
        label, falls_through = jumps.get(i, (None, True))
        following[i] = [i + 1] if falls_through and i + 1 < len(blocks) else []
        following[i] += [labels[label]] if label in labels else []
    return blocks, following, lines


def _loops(following: dict[int, list[int]]) -> tuple[set[int], dict[int, set[int]]]:
    """The blocks that can be reached, and each loop's blocks by its head."""
    seen, path, back = {0}, {0: iter(following[0])}, collections.defaultdict(list)
    while path:
        here = next(reversed(path))
        if (there := next(path[here], None)) is None:
            del path[here]
        elif there in path:
            back[there].append(here)
        elif there not in seen:
            seen.add(there)
            path[there] = iter(following[there])
    loops = {}
    for head, ends in back.items():
        body = {head, *ends}
        while more := {i for i in seen - body if (body - {head}) & {*following[i]}}:
            body |= more
        loops[head] = body
    return seen, loops


def _while_loops(source: Any) -> dict[str, set[int]]:
    """The lines of each `while` in a kernel's source, by its condition."""
    tree = ast.increment_lineno(ast.parse("".join(source.raw_src)), source.starting_line_number - 1)
    loops = (node for node in ast.walk(tree) if isinstance(node, ast.While))
    return {ast.unparse(x.test): set(range(x.lineno, x.end_lineno + 1)) for x in loops}


def count(launch: Launch, steps: tuple[int, ...]) -> Counts:
    """Both sides of a branch count, but not the slow paths of float64 division and roots.

    A loop whose length depends on the data takes the first of `steps` if it holds another loop,
    and otherwise the last.
    """
    compiled, given = launch.compiled, launch.given
    code = _run_tool(compiled, triton.knobs.nvidia.nvdisasm.path, "-c", "-g")
    blocks, following, lines = _blocks(code)
    reached, loops = _loops(following)
    whiles, tile = _while_loops(compiled.src.fn), (given["CHUNKS"], given["ROWS"], given["LANES"])
    strips = math.ceil(given["columns"] / (tile[0] * tile[2] * launch.grid[1]))
    times, passes = dict.fromkeys(reached, 1), 0
    for head, body in sorted(loops.items(), key=lambda loop: -len(loop[1])):
        own = set().union(*(lines[i] for i in body))
        overlap = {test: len(own & x) / len(own | x) for test, x in whiles.items() if own & x}
        condition = max(overlap, key=overlap.__getitem__, default="")
        if "columns" in condition:
            trips, passes = strips, passes + times[head]
        else:
            is_outer = any(other < body for other in loops.values())
            trips = steps[0 if is_outer else -1] if condition else 1
        times |= {i: times[i] * trips for i in body}
    each: collections.Counter[str] = collections.Counter()
    loaded: collections.Counter[int] = collections.Counter()
    for i in reached:
        if any(op.startswith("CALL") for op in blocks[i][:-1]):
            continue
        for op in blocks[i]:
            pipe = next((name for name, ops in _PIPES.items() if re.match(ops, op)), "other")
            each.update({"all": times[i], pipe: times[i]})
            if pipe == "load":
                bits = int((re.findall(r"\.U?(16|64|128)\b", op) or [32])[0])
                loaded[bits] += bits * times[i]
    return Counts(
        each,
        32 * compiled.metadata.num_warps,
        math.prod(launch.grid),
        *resources(compiled),
        max(loaded, key=loaded.__getitem__, default=0),
        _bytes_moved(launch, passes, has_series=steps[-1] > 0),
        max(1, passes * strips),
        tile,
    )


def _bytes_moved(launch: Launch, passes: int, has_series: bool) -> int:
    given = launch.given
    tensors = {x.data_ptr(): x for x in given.values() if torch.is_tensor(x)}.values()
    # A series without terms never touches its scratch, which is float64 and as large as θ.
    weights = given["rows"] * given["columns"]
    scratch = [x.dtype == torch.float64 and x.ndim == 4 and x.numel() >= weights for x in tensors]
    used = [x for x, unused in zip(tensors, scratch, strict=True) if has_series or not unused]
    sizes = [min(x.nbytes, x.untyped_storage().nbytes()) for x in used]
    in_use = 4 * given["columns"] * given["ROWS"] * min(launch.grid[0], 512)
    return sum(sizes) + max(sizes) * max(0, passes - 1) * (in_use > _CACHE_BYTES)
