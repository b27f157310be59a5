"""A fit's estimates as text, for the printout and the report alike."""

import math
from collections.abc import Mapping
from typing import Any

Estimate = Mapping[str, Any]


def coefficient_in_words(coefficient: Estimate) -> str:
    error = coefficient["standard_error"]
    return f"{coefficient['estimate']:.5g}" + ("" if error is None else f" ± {error:.3g}")


def spread_in_words(spread: Estimate) -> str:
    estimate = math.inf if spread["estimate"] is None else spread["estimate"]
    if spread["high"] is None:
        return f"{estimate:.4g}"
    # A spread on its boundary is only ever near 0.
    estimate = 0 if estimate < 1e-4 * spread["high"] else estimate
    return f"{estimate:.4g} ({spread['low']:.3g} to {spread['high']:.3g})"


def coefficient_rows(result: Estimate) -> list[list[str]]:
    """A header, and a row for each weight that has a shared effect or a spread."""
    shared, levels = result["coefficients"], result["spreads"]
    rows = [["Weight", "Estimate", "Standard error", *(f"SD by {x} (95%)" for x in levels)]]
    for name in dict.fromkeys([*shared, *(x for own in levels.values() for x in own)]):
        effect = shared.get(name, {"estimate": 0, "standard_error": None})
        error = "" if effect["standard_error"] is None else f"{effect['standard_error']:.4g}"
        spreads = [spread_in_words(own[name]) if name in own else "" for own in levels.values()]
        rows.append([name, f"{effect['estimate']:.5g}", error, *spreads])
    return rows


def calibration_in_words(calibration: Estimate) -> list[str]:
    bins, coverage = calibration["bins"], calibration["coverage"]
    pairs = "; ".join(f"{x['predicted']:.3g} → {x['observed']:.3g}" for x in bins)
    found = [f"On {calibration['rows']:,} held-out rows, mean predicted → observed: {pairs}."]
    if coverage:
        held = ", ".join(f"{x['level']:.0%} intervals held {x['covered']:.0%}" for x in coverage)
        found.append(f"The {held}.")
    return found
