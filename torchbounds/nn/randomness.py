"""The global random generators of torch, NumPy and Python, which users' code may draw from."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch


def state_outside_torch() -> tuple[Any, ...]:
    """It compares equal as long as neither NumPy's generator nor Python's has been used."""
    _, keys, *rest = np.random.get_state()
    return random.getstate(), keys.tobytes(), *rest  # type: ignore[attr-defined]


def state(device: torch.device) -> tuple[Any, ...]:
    """It compares equal as long as no generator has been used."""
    own = torch if device.type == "cpu" else torch.get_device_module(device)
    on_device = own.get_rng_state() if device.type == "cpu" else own.get_rng_state(device)
    return *state_outside_torch(), *(
        x.numpy().tobytes() for x in (torch.get_rng_state(), on_device)
    )


def reset(device: torch.device) -> None:
    """Put every generator in one fixed state. Use it inside `set_aside`."""
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)
    if device.type != "cpu":
        fixed = torch.Generator(device).manual_seed(0).get_state()
        torch.get_device_module(device).set_rng_state(fixed, device)


@contextlib.contextmanager
def set_aside(device: torch.device) -> Iterator[None]:
    """Afterwards every generator goes on as if nothing had happened."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(
            [] if device.type == "cpu" else [device], device_type=device.type
        ):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
