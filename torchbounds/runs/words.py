"""Assumptions in words, for every place that shows a bound."""

from typing import Any

import numpy as np

from torchbounds.priors.base import Prior


def _amount(value: Any) -> str:
    low, high = np.min(value), np.max(value)
    return f"{low:,.10g}" if low == high else f"{low:,.10g} to {high:,.10g}"


def assumptions_in_words(facts: dict[str, Any], best: dict[str, Any] | None = None) -> str:
    """One sentence for the `assumptions` of a tuned or evaluated prior, or of a grid's `best`."""
    horizon = (best["parameters"] if best else {}).get("horizon", facts["horizon"])
    loss = f"{facts['likelihood']} regression"
    if facts["likelihood"] == "linear":
        loss += f" with noise {_amount(facts['noise'])}"
    elif facts["likelihood"] == "smooth":
        loss = f"a loss with curvature at most {_amount(facts['curvature'])}"
    inputs = {
        "ball": f"every input has norm at most {_amount(facts.get('radius', 1))}",
        "standardized": "each feature has mean square at most 1",
        "inputs": "the inputs are the ones given",
    }[facts["design"]]
    return f"{loss}; at most {_amount(horizon)} examples; {inputs}; any targets"


def ranges_in_words(prior: Prior) -> list[tuple[str, str]]:
    """The spread of each hyperparameter that is too long to print."""
    return [
        (name, f"from {value.min():.4g} to {value.max():.4g}, median {value.median():.4g}")
        for name, value, _ in prior._hyperparameters()
        if value.numel() > 8
    ]


def levels_in_words(fit: dict[str, Any]) -> list[str]:
    """What the stored prior of nested tasks leaves out, from the "fit" entry of `prior.json`."""
    if isinstance(fit["task"], str) or len(fit["task"]) < 2:
        return []
    group = repr(fit["task"][0])
    shared = f"The log-loss is for a learner that takes the tasks of each {group} together."
    if fit["standardized_prior"]["family"] != "hierarchical":
        return [
            f"This is the prior of one task in a new {group}, with the levels' covariances added.",
            f"{shared} One that starts every task afresh from this prior can lose more.",
        ]
    if not fit["fallback"]:
        return [shared]
    return [
        shared,
        f"It also mixes in the fallback for each {group} separately, which this prior leaves out. "
        "Without that it can lose more.",
    ]
