"""Turning arguments into tensors, and checking them under any torch transform."""

import contextlib
import contextvars
import ctypes
import functools
import operator
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import forward_ad
from torch.distributions import constraints

TensorLike: TypeAlias = Tensor | np.ndarray | float | Sequence[Any]

_WORDS: dict[constraints.Constraint, str] = {
    constraints.real: "finite",
    constraints.positive: "positive and finite",
    constraints.nonnegative: "zero or more, and finite",
    constraints.unit_interval: "between 0 and 1",
    constraints.simplex: "non-negative and sum to 1",
    constraints.lower_cholesky: "lower triangular with a positive diagonal",
}
# torch marks every other kind of tensor with a dispatch key: lazy negation, sparsity and so on.
_PLAIN_TYPES = Tensor, torch.nn.Parameter
_PLAIN_KEYS = "CPU CUDA AutogradCPU AutogradCUDA AutocastCPU AutocastCUDA ADInplaceOrView"
_UNUSUAL_KEYS = ~functools.reduce(
    operator.or_,
    (
        torch.DispatchKeySet(getattr(torch.DispatchKey, key)).raw_repr()
        for key in _PLAIN_KEYS.split()
    ),
)
_PRE_DISPATCH = torch.DispatchKey.PreDispatch
_TRACERS = tuple(torch._C._TorchDispatchModeKey.__members__.values())  # fake, proxy and functional
_may_read = contextvars.ContextVar("may_read", default=True)
_copied_by_graphs: list[Tensor] = []  # A CUDA graph reads them again at each replay.


def as_tensor(value: TensorLike, name: str) -> Tensor:
    """A floating tensor that keeps the caller's graph and memory; plain numbers become float64."""
    if not isinstance(value, Tensor) and is_array(value):
        value = _plain_array(value, name)
    if isinstance(value, np.ndarray) and value.dtype.kind in "fiub":
        value = _from_numpy(value)
    elif isinstance(value, list | tuple) and any(map(is_array, value)):
        _require_one_order(value, name)
        parts = [as_tensor(part, name) for part in value]
        device = max((part.device for part in parts), key=lambda device: device.type != "cpu")
        device = torch.device("cpu") if device.type == "mps" else device
        shape = broadcast_shape({f"{name}[{i}]": part.shape for i, part in enumerate(parts)})
        value = torch.stack([widened(part, device).expand(shape) for part in parts])
    elif not isinstance(value, Tensor):
        try:
            value = torch.tensor(value, dtype=torch.float64)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(
                f"{name} must be a real number or a rectangular array of them; got {value!r:.80}"
            ) from error
    if value.is_complex():
        raise ValueError(f"{name} must be real; got dtype {value.dtype}")
    if not torch.compiler.is_compiling() and value.is_neg():
        value = value.resolve_neg()  # Its memory holds the other sign, which no kernel may read.
    return value if value.is_floating_point() else value.double()


def is_array(value: Any) -> bool:
    """Whether this is a tensor, or an array of NumPy's, pandas' or any other library's."""
    if isinstance(value, Tensor | np.ndarray):
        return True
    plain = isinstance(value, int | float | list | tuple | np.generic)
    return not plain and hasattr(value, "__array__")


def _plain_array(value: Any, name: str) -> np.ndarray:
    if torch.compiler.is_compiling():
        return value
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        first = np.argwhere(np.ma.getmaskarray(value))[0].tolist()
        raise ValueError(f"{name} is masked at index {first}; fill or drop the masked entries")
    array = np.asarray(value)
    if array.dtype.kind != "O" or isinstance(value, np.ndarray):
        return array
    if array.ndim == 1 and len(array) and isinstance(array[0], np.ndarray | list):
        with contextlib.suppress(TypeError, ValueError):  # a column that holds a vector a row
            return np.array(array.tolist(), np.float64)
    # Nullable or mixed columns come as objects.
    for label, column in value.items() if array.ndim == 2 and hasattr(value, "items") else ():
        if column.dtype.kind not in "fiub":
            _plain_array(column, f"{name}, column {label!r},")
    with contextlib.suppress(TypeError, ValueError, AttributeError):
        return np.asarray(value.astype("Float64").to_numpy(np.float64, na_value=np.nan))
    raise ValueError(f"{name} must hold real numbers; got {array.ravel()[:3].tolist()!r:.80}")


def _require_one_order(parts: Sequence[Any], name: str) -> None:
    labels = [list(part.keys()) for part in parts if hasattr(part, "iloc")]
    for other in labels:
        if other != labels[0] and set(other) == set(labels[0]):
            raise ValueError(
                f"{name} has parts labelled {labels[0]!r:.80} and {other!r:.80}; "
                "put them in one order"
            )


def _from_numpy(array: np.ndarray) -> Tensor:
    if torch.compiler.is_compiling():
        return torch.from_numpy(array)
    if array.dtype.kind != "f" or array.itemsize > 8:
        array = array.astype(np.float64)
    elif not array.dtype.isnative or min(array.strides, default=0) < 0:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    with warnings.catch_warnings():
        # Read-only memory maps are safe to share: inputs are never written to.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


def result_dtype(theta: Tensor) -> torch.dtype:
    """float64 for float64 weights, and float32 for anything narrower."""
    return torch.float64 if theta.dtype == torch.float64 else torch.float32


def concrete(tensor: Tensor) -> Tensor | None:
    """The plain values behind a tensor (all of them, under vmap), or None if it has none."""
    if torch.compiler.is_compiling() or not isinstance(tensor, Tensor):
        return None
    plain = torch.func.debug_unwrap(tensor.detach()) if is_transforming() else tensor
    return None if plain.is_meta or isinstance(plain, FakeTensor) else plain


@contextlib.contextmanager
def without_reads() -> Iterator[None]:
    """Inside, loops run for a fixed count and nothing else waits for a value either."""
    token = _may_read.set(False)
    try:
        yield
    finally:
        _may_read.reset(token)


def readable(tensor: Tensor) -> Tensor | None:
    """As `concrete`, but None where the host may not wait for the values."""
    values = concrete(tensor)
    if values is None or not _may_read.get() or is_capturing(values.device) or is_recording():
        return None
    return values.detach() if values.requires_grad else values


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def in_float64(tensor: Tensor) -> Tensor:
    """The tensor widened where it is, or on the host if it is on one of Apple's GPUs."""
    return (tensor.cpu() if tensor.is_mps else tensor).double()


def widened(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor in float64 on a device. A copy from the host neither waits nor spoils a graph."""
    if device.type != "cuda" or tensor.device.type != "cpu" or not is_eager(tensor):
        # Apple's GPUs have no float64, and may give zeros if asked to widen as they move.
        return tensor.to(device).double()
    if tensor.numel() == 1 and not needs_derivatives(tensor):
        value = np.ravel(tensor.tolist())[0]
        return torch.full(tensor.shape, value, dtype=torch.float64, device=device)
    tensor = tensor.double()
    if is_capturing(device):
        tensor = tensor.pin_memory()
        _copied_by_graphs.append(tensor.detach())
    return tensor.to(device, non_blocking=is_capturing(device) or not tensor.is_pinned())


def is_plain_memory(tensor: Any) -> bool:
    """Whether a kernel may read a tensor: its address, strides and dtype give its values.

    This is the one place that decides. Whatever it refuses takes the torch reference.
    """
    return (
        type(tensor) in _PLAIN_TYPES
        and not torch._C._dispatch_keys(tensor).raw_repr() & _UNUSUAL_KEYS
    )


def number_in(tensor: Tensor) -> float | None:
    """The value of a constant float64 scalar on the host. Only for code that is not transformed."""
    if tensor.ndim or tensor.requires_grad or tensor.dtype != torch.float64 or not tensor.is_cpu:
        return None
    return (
        ctypes.c_double.from_address(tensor.data_ptr()).value if is_plain_memory(tensor) else None
    )


def filled(value: float, ndim: int, device: torch.device) -> Tensor:
    """A number in float64 with this many axes. Calls share it, so it must not be changed."""
    if is_capturing(device):  # A graph would go on reading a shared one after it was dropped.
        return torch.full((1,) * ndim, value, dtype=torch.float64, device=device)
    stream = torch.cuda.current_stream(device.index) if device.type == "cuda" else None
    return _filled(value, ndim, device, stream)


@functools.lru_cache(256)
def _filled(value: float, ndim: int, device: torch.device, stream: object) -> Tensor:
    """Each stream has its own, as it might otherwise read one that another has yet to fill."""
    with torch.inference_mode(False):
        return torch.full((1,) * ndim, value, dtype=torch.float64, device=device)


def everywhere(condition: Tensor) -> bool:
    """Whether a condition is known to hold for every element, as an early exit needs."""
    values = readable(condition)
    return values is not None and bool(values.all())


def is_eager(tensor: Tensor) -> bool:
    """Whether the tensor holds data and nothing but reverse-mode autograd is watching."""
    return not is_transforming() and concrete(tensor) is not None


def is_transforming() -> bool:
    return (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or is_recording()
    )


def is_recording() -> bool:
    """Whether a tracer such as `make_fx` or `torch.jit.trace` is making a graph of the operations.

    It would miss a kernel's work, and fix for all inputs any value that was read.
    """
    if torch._C._is_tracing() or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH):
        return True
    modes = torch._C._len_torch_dispatch_stack()
    return modes > 0 and any(map(torch._C._get_dispatch_mode, _TRACERS))


def needs_derivatives(*tensors: Tensor | None) -> bool:
    wanted = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    return wanted or is_transforming()


def checked(value: TensorLike, name: str, constraint: constraints.Constraint) -> Tensor:
    """The value as a tensor, or a ValueError that shows the offending entry.

    Where values cannot be read, as in compiled code, a bad entry becomes NaN, never a low bound.
    """
    tensor = as_tensor(value, name)
    if tensor.ndim < constraint.event_dim:
        raise ValueError(
            f"{name} must have at least {constraint.event_dim} axes; got {tuple(tensor.shape)}"
        )
    valid = constraint.check(tensor)
    valid = valid.reshape(valid.shape + (1,) * constraint.event_dim) & tensor.isfinite()
    if readable(valid) is None:
        return torch.where(valid, tensor, torch.nan)
    if not everywhere(valid):
        words = _WORDS.get(getattr(constraint, "base_constraint", constraint))
        words = words or getattr(constraint, "words", f"within {constraint}")
        raise ValueError(f"{name} must be {words}; got {_offender(tensor, valid, constraint)}")
    return tensor


def _offender(tensor: Tensor, valid: Tensor, constraint: constraints.Constraint) -> str:
    if is_transforming() or constraint.event_dim:
        return f"{concrete(tensor)}"
    index = (~valid).nonzero()[0].tolist()
    return f"{tensor[tuple(index)].item():g}" + (f" at index {index}" if index else "")


def broadcast_shape(shapes: dict[str, Sequence[int]]) -> tuple[int, ...]:
    """The common shape of named arguments, or a ValueError that lists them."""
    ndim = max(len(shape) for shape in shapes.values())
    common = [1] * ndim
    for shape in shapes.values():
        for axis, size in enumerate(shape, ndim - len(shape)):
            if size != 1 and common[axis] != 1 and common[axis] != size:
                listed = ", ".join(f"{name} {tuple(s)}" for name, s in shapes.items() if len(s))
                raise ValueError(f"these shapes do not broadcast together: {listed}")
            if size != 1:
                common[axis] = size
    return tuple(common)


def sum_features(terms: Tensor, features: int) -> Tensor:
    """The sum over the last axis, kept, of terms that may be shared by all the features."""
    return terms * features if terms.shape[-1] == 1 else terms.sum(-1, keepdim=True)


def centered(theta: Tensor, loc: Tensor | None) -> Tensor:
    """θ − loc in float64."""
    return theta.double() if loc is None else theta.double() - loc
