"""Warm timings taken in turns, so that a noisy machine affects every entry alike."""

import importlib.util
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor


@dataclass
class Bench:
    device: torch.device
    shrink: int
    scratch: Path | None
    missed: list[str] = field(default_factory=list)

    def weights(self, rows: int, *row: int) -> Tensor:
        return torch.randn(max(1, rows // self.shrink), *row, device=self.device)

    def time(
        self,
        work: dict[str, Callable[[], Any]],
        rounds: int = 7,
        agree: bool = False,
        before: Callable[[], None] | None = None,
    ) -> dict[str, float]:
        """Median seconds, which are also printed. With `agree`, all must return the same values."""
        answers = {name: function() for name, function in work.items()}
        if agree:
            first, *others = (
                np.asarray(torch.as_tensor(a).cpu()) for a in map(_plain, answers.values())
            )
            for name, other in zip(list(work)[1:], others, strict=True):
                np.testing.assert_allclose(other, first, rtol=1e-4, err_msg=name)
        del answers
        taken: dict[str, list[float]] = {name: [] for name in work}
        for _ in range(rounds):
            for name, function in work.items():
                if before:
                    before()
                began = self._now()
                function()
                taken[name].append(self._now() - began)
        medians = {name: statistics.median(times) for name, times in taken.items()}
        for name, seconds in medians.items():
            print(f"{1000 * seconds:11.3f} ms  {name}")
        return medians

    def _now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()

    def target(
        self, name: str, found: float, at_most: float | None = None, at_least: float | None = None
    ) -> None:
        met = found <= at_most if at_least is None else found >= at_least
        goal = f"at most {at_most}" if at_least is None else f"at least {at_least}"
        print(f"{found:11.2f}     {name}: {goal}, {'met' if met else 'MISSED'}")
        self.missed += [] if met else [name]

    def jax(self) -> Any:
        """jax, if it is installed and can use this device."""
        if importlib.util.find_spec("jax"):
            os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
            import jax

            if (jax.default_backend() == "cpu") == (self.device.type == "cpu"):
                return jax
        print("jax is not installed for this device, so it is left out")
        return None


def _plain(answer: Any) -> Any:
    return answer if isinstance(answer, Tensor) else np.array(answer)
