"""Running GIL-free work on as many threads as torch uses."""

import collections
import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

T = TypeVar("T")
_state = threading.local()
_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# torch's idle OpenMP threads spin for milliseconds, taking cores from any others, so borrow them.
_openmp = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def in_parallel(function: Callable[[int], T], count: int) -> list[T]:
    """function(0), …, function(count − 1), on torch's threads. A nested call stays on its own."""
    waiting, results, errors = iter(range(count)), {}, list[BaseException]()
    threads = min(count, free_threads())

    def drain(_: object) -> None:
        _state.busy = True
        try:
            for index in waiting:
                results[index] = function(index)
        except BaseException as error:
            errors.append(error)
            collections.deque(waiting, maxlen=0)
        finally:
            _state.busy = False

    if threads <= 1:
        return [function(index) for index in waiting]
    if _openmp:
        _openmp(_Task(drain), None, threads, 0)
    else:
        with ThreadPoolExecutor(threads) as pool:
            pool.map(drain, range(threads))
    if errors:
        raise errors[0]
    return [results[index] for index in range(count)]


def free_threads() -> int:
    return 1 if getattr(_state, "busy", False) else torch.get_num_threads()
