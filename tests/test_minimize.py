"""The minimiser, on functions whose optimum is known on paper."""

import numpy as np
import pytest

from torchbounds.optimize.lbfgs import Box, Point
from torchbounds.optimize.search import Block, minimize

CENTER, CURVATURES = np.array([1.0, -2.0, 0.5]), np.array([1.0, 30.0, 0.1])


def bowl(height):
    def function(x):
        offset = x - CENTER
        return Point(x, height + CURVATURES @ np.cosh(offset), CURVATURES * np.sinh(offset))

    return function


def search(function, box, **how):
    return minimize(function, function(np.zeros(len(box.low))), box, tolerance=1e-6, **how)


@pytest.mark.parametrize("height", [-1e4, -CURVATURES.sum(), 1e4])
def test_an_absolute_tolerance_ignores_the_functions_height(height):
    result, plain = (search(bowl(x), Box.unbounded(3), max_steps=100) for x in (height, 0.0))
    np.testing.assert_allclose(result.point.x, CENTER, atol=1e-5)
    assert (result.steps, result.exhausted) == (plain.steps, False)


def test_it_says_when_the_steps_ran_out():
    result = search(bowl(0.0), Box.unbounded(3), max_steps=2)
    assert (result.steps, result.exhausted) == (2, True)


def test_it_names_an_optimum_at_infinity_where_the_value_tends_to_zero():
    blocks = [Block("scale", slice(None), ("0", "∞"))]
    result = search(
        lambda x: Point(x, np.exp(x[0]), np.exp(x)), Box.unbounded(1), max_steps=100, blocks=blocks
    )
    assert result.boundaries == ["scale → 0"]
    assert (result.converged, result.message) == (False, "ran to a boundary: scale → 0")


def test_a_search_goes_on_from_an_earlier_one():
    box, function = Box.unbounded(3), bowl(0.0)
    whole, first = (search(function, box, max_steps=steps) for steps in (100, 5))
    assert (first.converged, first.message) == (False, "stopped after 5 steps, before converging")
    rest = minimize(function, first.point, box, tolerance=1e-6, max_steps=100, after=first)
    np.testing.assert_allclose(rest.point.x, CENTER, atol=1e-5)
    assert (rest.converged, rest.message) == (True, f"converged in {rest.steps} steps")
    assert 5 < rest.steps <= whole.steps + 1
