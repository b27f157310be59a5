"""Special functions from arithmetic alone, so that they vectorise on any backend.

Each is good to a few units in the last place of `bits`-bit floats. The polynomials are Chebyshev
fits to the standard library's functions, made on first use.
"""

import math
from collections.abc import Callable

from torchbounds.kernels.tracing.graph import Node, apply, lifted, where
from torchbounds.numerics.special import chebyshev_fit

_LOG_2_HEAD = 0.693145751953125  # Its multiples are exact in either precision.
_LOG_2_TAIL = 1.4286068203094173e-06
_LARGEST_POWER = {32: 120, 64: 1000}  # of two; exp is taken as 0 or infinite beyond
_LAST_ERFC = 6.5
_WARP = 0.35


def _polynomial(x: Node, coefficients: list[float]) -> Node:
    total = lifted(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = apply("fma", total, x, coefficient)
    return total


def _exp_parts(x: Node, bits: int) -> tuple[Node, Node]:
    """2ᵏ and eʳ − 1, where x = k ln 2 + r. Arguments that are out of range are the caller's."""
    k = apply("floor", apply("fma", x, 1 / math.log(2), 0.5))
    r = apply("fma", k, -_LOG_2_TAIL, apply("fma", k, -_LOG_2_HEAD, x))
    series = [1 / math.factorial(j) for j in range(2, 8 if bits == 32 else 14)]
    return apply("power_of_two", k), apply("fma", r * r, _polynomial(r, series), r)


def _saturated(x: Node, value: Node, lowest: float, bits: int) -> Node:
    reach = _LARGEST_POWER[bits] * math.log(2)
    return where(x < -reach, lowest, where(x > reach, math.inf, value))


def _exp(x: Node, bits: int) -> Node:
    whole, rest = _exp_parts(x, bits)
    return _saturated(x, apply("fma", whole, rest, whole), 0.0, bits)


def _expm1(x: Node, bits: int) -> Node:
    whole, rest = _exp_parts(x, bits)
    return _saturated(x, apply("fma", whole, rest, whole - 1), -1.0, bits)


def _log(x: Node, bits: int) -> Node:
    k = apply("exponent", x * math.sqrt(2))
    fraction = x * apply("power_of_two", -k)
    s = (fraction - 1) / (fraction + 1)
    series = [2 / (2 * j + 1) for j in range(5 if bits == 32 else 11)]
    value = apply("fma", k, math.log(2), s * _polynomial(s * s, series))
    edge = 2.0 ** _LARGEST_POWER[bits]
    return where(x < 1 / edge, where(x < 0, math.nan, -math.inf), where(x > edge, math.inf, value))


def _log1p(x: Node, bits: int) -> Node:
    rounded = 1 + x
    lost = where(apply("abs", x - 0.25) < 0.75, (x - (rounded - 1)) / rounded, 0)
    return apply("log", rounded) + lost


def _scaled_erfc(warped: float) -> float:
    x = (1 / (warped + 0.65) - 1) / _WARP
    return math.erfc(x) * math.exp(x * x)


def _erfc(x: Node, bits: int) -> Node:
    """Beyond `_LAST_ERFC`, where it is below 1e-19, only its absolute error is small."""
    warped = 1 / apply("fma", apply("abs", x), _WARP, 1) - 0.65
    fit = chebyshev_fit(
        _scaled_erfc, 1 / (1 + _WARP * _LAST_ERFC) - 0.65, 0.35, 8 if bits == 32 else 17
    )
    tail = apply("exp", -(x * x)) * _polynomial(warped, fit)
    return where(x < 0, 2 - tail, tail)


def _odd(function: Callable[[Node], Node]) -> Callable[[Node, int], Node]:
    def mirrored(x: Node, bits: int) -> Node:
        value = function(apply("abs", x))
        return where(x < 0, -value, value)

    return mirrored


def _sinh(x: Node) -> Node:
    grown = apply("expm1", x)
    return 0.5 * (grown + grown / (grown + 1))


def _cosh(x: Node, bits: int) -> Node:
    grown = apply("expm1", apply("abs", x)) + 1
    return 0.5 * (grown + 1 / grown)


def _tanh(x: Node) -> Node:
    shrunk = apply("expm1", -2 * x)
    return -shrunk / (shrunk + 2)


def _asinh(x: Node) -> Node:
    return apply("log1p", x + x * (x / (1 + apply("sqrt", 1 + x * x))))


EXPANSIONS: dict[str, Callable[[Node, int], Node]] = {
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "erfc": _erfc,
    "sinh": _odd(_sinh),
    "cosh": _cosh,
    "tanh": _odd(_tanh),
    "asinh": _odd(_asinh),
}
