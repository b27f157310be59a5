"""Compiling a stage with Triton for the tile in hand, and launching it."""

import functools
import hashlib
import linecache
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from torchbounds.kernels import dispatch
from torchbounds.kernels.cuda.tiles import Needs, Tile, choose_tile
from torchbounds.kernels.cuda.triton_code import TritonCode, Variant
from torchbounds.kernels.tracing.graph import ROW
from torchbounds.kernels.tracing.instructions import Format, Sizes, Strided
from torchbounds.kernels.tracing.stages import Stage

NAME = "cuda"
OPTIONS = {"enable_fp_fusion": True}  # whatever the environment says
_REPLICATED = 2**20  # A sum over rows has copies up to this size, so that atomics rarely collide.
_SEARCH_STEPS, _SERIES_STEPS = 6, 48  # more than nearly any row takes
_SPARE_TURNS, _MOST_TURNS = 3, 512
_WEIGHTS_PER_TURN = 2**19  # A launch with nothing left to do takes as long as reading these.


def copies(rows: int, size: int) -> int:
    return max(1, min(64, rows // 64, _REPLICATED // size))


def scratch_rows(rows: int, copies: int) -> int:
    return rows


@functools.cache
def processors(device: torch.device) -> int:
    is_card = device.type == "cuda"
    return torch.cuda.get_device_properties(device).multi_processor_count if is_card else 1


@functools.cache
def _jitted(source: str) -> Any:
    name = f"<torchbounds stage {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(source), None, source.splitlines(True), name  # Triton reads it.
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(compile(source, name, "exec"), namespace)
    return namespace["stage"]


def launch(
    kernel: Any, grid: tuple[int, ...], like: Tensor, *arguments: Any, **options: Any
) -> Any:
    """Launch through Triton's own dispatch, which gives the compiled kernel that it chose."""
    with dispatch.compiling("cuda"), torch.cuda.device_of(like):
        return kernel[grid](*arguments, **options, **OPTIONS)


class Kernel:
    def __init__(self, stage: Stage, formats: Mapping[str, Format], narrow: bool) -> None:
        self._write = functools.partial(TritonCode, stage, formats, narrow)
        self._variants: dict[Variant, tuple[Any, TritonCode]] = {}
        streaming = self._write(Variant())
        streaming.emit()
        self._passes, self._totals = streaming.passes, streaming.totals
        self._needs = Needs.of(stage, narrow, sum(1 + depth for depth in self._passes))
        self._has_rows, self._effects = ROW in stage.axes, {x.op for x in stage.effects}

    def _tile(self, rows: int, columns: int, device: torch.device) -> Tile:
        rows = rows if self._has_rows else 1
        tile = choose_tile(self._needs, rows, columns, processors(device))
        if triton.knobs.runtime.interpret and tile.splits == 1:
            # The interpreter takes as long over a program of any size.
            most = max(1, 2**16 // (tile.chunks * tile.lanes))
            tile = tile._replace(rows=min(triton.next_power_of_2(rows), most))
        return tile if self._has_rows else tile._replace(rows=1)

    def copies_for_a_fixed_order(self, rows: int, columns: int, device: torch.device) -> int | None:
        """A copy of each sum for each program. Atomic additions to a table have no fixed order."""
        if "scatter" in self._effects:
            return None
        return -(-rows // self._tile(rows, columns, device).rows) if "add" in self._effects else 1

    def _turns(self, weights: int) -> int:
        """How many passes a row's programs share. The host cannot know how long a loop runs."""
        steps = _SERIES_STEPS if self._needs.has_series else _SEARCH_STEPS
        enough = sum(steps**depth for depth in self._passes)
        affordable = max(len(self._passes) + _SPARE_TURNS, weights // _WEIGHTS_PER_TURN)
        return min(enough, affordable, _MOST_TURNS)

    def prepare(
        self, layouts: Mapping[str, Strided], sizes: Sizes, tiled_for: Sizes, device: torch.device
    ) -> "Launch":
        tile = self._tile(tiled_for.rows, tiled_for.columns, device)
        variant = Variant(
            resident=tile.resident,
            whole=tiled_for.columns % (tile.chunks * tile.lanes) == 0,
            shared=tile.splits > 1 and self._totals > 0,
            by_setting=sizes.settings > 1,
        )
        if variant not in self._variants:
            code = self._write(variant)
            self._variants[variant] = _jitted(code.text()), code
        kernel, code = self._variants[variant]
        rows = sizes.rows if self._has_rows else 1
        strides = [getattr(layouts[name], field) for name, field in code.strides]
        numbers = (
            *strides,
            rows,
            sizes.rows,
            sizes.columns,
            sizes.number,
            sizes.copies,
            sizes.settings,
        )
        tensors = [layouts[name].tensor for name in code.pointers]
        programs = -(-rows // tile.rows) * sizes.settings
        common = kernel, tile, programs, tensors, numbers, device
        if not variant.shared:
            return Launch(*common)
        turns = self._turns(tiled_for.rows * tiled_for.columns)
        return SharedLaunch(*common, turns=turns, totals=self._totals)


class Launch:
    """A kernel at some sizes and strides. Calling it with the tensors runs it."""

    def __init__(
        self,
        jitted: Any,
        tile: Tile,
        programs: int,
        tensors: Sequence[int],
        numbers: Sequence[int],
        device: torch.device,
    ) -> None:
        self.kernel = jitted, tile._replace(splits=1)
        self._tile, self._programs, self._device = tile, programs, device
        self._tensors, self._numbers, self._shape = tensors, numbers, tile[:3]
        self._direct: dict[int, Any] = {}  # the compiled kernel at its grid, by `splits`

    def __call__(self, tensors: Sequence[Tensor]) -> None:
        self._start(tensors, self._tile.splits)

    def _start(self, tensors: Sequence[Tensor], splits: int, *sharing: Any) -> None:
        pointers = [tensors[index] for index in self._tensors]
        arguments = *pointers, *self._numbers, *sharing, *self._shape
        # The signature fixes all that Triton specialises on, so its dispatch is needed only once.
        if direct := self._direct.get(splits):
            driver = triton.runtime.driver.active
            if self._device.index in (current := driver.get_current_device(), None):
                return direct(*arguments, stream=driver.get_current_stream(current))
        grid, options = (self._programs, splits, 1), {"num_warps": self._tile.warps}
        if self._tile.needs_registers and not torch.version.hip:
            options["maxnreg"] = 255  # Left to itself, NVIDIA's assembler would spill a few.
        compiled = launch(self.kernel[0], grid, pointers[0], *arguments, **options)
        if compiled is not None:  # The interpreter has none.
            self._direct[splits] = compiled[grid]


class SharedLaunch(Launch):
    """Programs that share a row's sums take one pass in each launch, so none waits for another.

    In the last launch one program finishes each row, however many passes are left.
    """

    def __init__(self, *launch: Any, turns: int, totals: int) -> None:
        super().__init__(*launch)
        self._turns, self._slots = turns, turns * totals

    def __call__(self, tensors: Sequence[Tensor]) -> None:
        splits = self._tile.splits
        shape = self._programs, self._slots, splits
        sharing = torch.empty(shape, dtype=torch.float64, device=self._device), self._slots, splits
        for turn in range(self._turns):
            self._start(tensors, splits, *sharing, turn, turn)
        self._start(tensors, 1, *sharing, self._turns, 2**31 - 1)
