"""Running a stage's machine code on torch's threads."""

import ctypes
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from torchbounds.kernels.cpu.llvm_code import LlvmCode
from torchbounds.kernels.cpu.machine_code import compiled
from torchbounds.kernels.cpu.threads import free_threads, in_parallel
from torchbounds.kernels.tracing.graph import COLUMN, ROW
from torchbounds.kernels.tracing.instructions import Format, Sizes, Strided
from torchbounds.kernels.tracing.stages import Stage, cost

NAME = "cpu"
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


class Kernel:
    def __init__(self, stage: Stage, formats: Mapping[str, Format], narrow: bool) -> None:
        code = LlvmCode(stage, formats, narrow)
        self._engine = compiled(code.text())  # It owns the machine code.
        self.function = _Function(self._engine.get_function_address("stage"))
        self.item_sizes = {name: formats[name].dtype.itemsize for name in code.tensors}
        loops = sum(x.op == "solution" or x.op == "sum" for x in stage.nodes)
        self.axes, self.cost = stage.axes, cost(stage.nodes) * (10 if loops > 4 else 1)

    def copies_for_a_fixed_order(self, rows: int, columns: int, device: torch.device) -> int | None:
        """Each piece has a copy of its own, so the order of a sum is always fixed."""
        return 1

    def prepare(
        self, layouts: Mapping[str, Strided], sizes: Sizes, tiled_for: Sizes, device: torch.device
    ) -> "Launch":
        return Launch(self, layouts, sizes)


class Launch:
    """A kernel at some sizes and strides. Calling it with the tensors runs it."""

    def __init__(self, kernel: Kernel, layouts: Mapping[str, Strided], sizes: Sizes) -> None:
        self.kernel, self._settings = kernel, sizes.settings
        used = [(layouts[name], size) for name, size in kernel.item_sizes.items()]
        self._values = [*sizes[:3], *(value for layout, _ in used for value in layout)]
        self._tensors = [(layout.tensor, layout.setting * size) for layout, size in used]
        self._pack = ctypes.c_int64 * len(self._values)
        rows = sizes.rows if ROW in kernel.axes else 1
        work = kernel.cost * rows * (sizes.columns if COLUMN in kernel.axes else 1)
        pieces = max(1, min(sizes.copies, rows, work // _SMALLEST_PIECE))
        self._ends = [rows * piece // pieces for piece in range(pieces + 1)]
        self._is_parallel = pieces > 1 or (sizes.settings > 1 and work > _SMALLEST_PIECE)

    def __call__(self, tensors: Sequence[Tensor]) -> None:
        addresses = [(tensors[index].data_ptr(), step) for index, step in self._tensors]
        pieces = len(self._ends) - 1

        def run(task: int) -> None:
            setting, piece = divmod(task, pieces)
            values = self._values.copy()
            values[3 :: len(Strided._fields)] = [at + setting * step for at, step in addresses]
            self.kernel.function(self._pack(*values), *self._ends[piece : piece + 2], piece)

        if self._is_parallel:
            in_parallel(run, pieces * self._settings)
        else:
            for setting in range(self._settings):
                run(setting)
