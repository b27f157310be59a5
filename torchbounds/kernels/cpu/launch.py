"""Compiling a stage with numba's LLVM, and running it on torch's threads."""

import ctypes
import functools
from collections.abc import Mapping

import llvmlite.binding as llvm
import numpy as np
from torch import Tensor

from torchbounds.kernels.cpu.llvm_code import LlvmCode
from torchbounds.kernels.cpu.threads import free_threads, in_parallel
from torchbounds.kernels.tracing.graph import COLUMN
from torchbounds.kernels.tracing.instructions import Format, Strided
from torchbounds.kernels.tracing.stages import Stage, cost

NAME = "cpu"
INTERLEAVED = True  # whether a table keeps each entry's terms together
_SMALLEST_PIECE = 2**20  # instructions
_Function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, *[ctypes.c_int64] * 3)


def copies(rows: int, size: int) -> int:
    """How many copies a sum over rows has. Each piece of the rows adds to its own."""
    return min(rows, 1 if free_threads() == 1 else free_threads() * (4 if size < 2**14 else 1))


def scratch_rows(rows: int, copies: int) -> int:
    return copies


def largest(numbers: Tensor) -> float:
    """The largest finite one of some float64 results, which lie in the host's memory already."""
    memory = (ctypes.c_double * numbers.numel()).from_address(numbers.data_ptr())
    values = np.ctypeslib.as_array(memory)
    return float(values.max(where=np.isfinite(values), initial=1e-300))


@functools.cache
def _target() -> tuple[llvm.Target, dict[str, str]]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    host = {"cpu": llvm.get_host_cpu_name(), "features": llvm.get_host_cpu_features().flatten()}
    return llvm.Target.from_triple(llvm.get_process_triple()), host


@functools.lru_cache(maxsize=4096)
def _compiled(text: str) -> llvm.ExecutionEngine:
    target, host = _target()
    machine, module = (
        target.create_target_machine(**host, opt=2, jit=True),
        llvm.parse_assembly(text),
    )
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(1))
    builder.getModulePassManager().run(module, builder)
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine


class Kernel:
    def __init__(self, stage: Stage, formats: Mapping[str, Format], narrow: bool) -> None:
        code = LlvmCode(stage, formats, narrow)
        self._engine = _compiled(code.text())  # It owns the machine code.
        self._function = _Function(self._engine.get_function_address("stage"))
        self._tensors, self._over_columns = code.tensors, COLUMN in stage.axes
        loops = sum(x.op == "solution" or x.op == "sum" for x in stage.nodes)
        self._cost = cost(stage.nodes) * (10 if loops > 4 else 1)

    def __call__(
        self, tensors: Mapping[str, Strided], sizes: tuple[int, int, int], rows: int, copies: int
    ) -> None:
        values = list(sizes)
        for name in self._tensors:
            values += (tensors[name].tensor.data_ptr(), *tensors[name][1:])
        arguments = (ctypes.c_int64 * len(values))(*values)
        work = self._cost * rows * (sizes[1] if self._over_columns else 1)
        pieces = max(1, min(copies, rows, work // _SMALLEST_PIECE))
        if pieces == 1:
            return self._function(arguments, 0, rows, 0)
        ends = [rows * piece // pieces for piece in range(pieces + 1)]
        in_parallel(lambda i: self._function(arguments, ends[i], ends[i + 1], i), pieces)
