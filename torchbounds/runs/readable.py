"""Results and their assumptions in words, for Python, the commands, reports and exports."""

import html
from typing import Any

import numpy as np

from torchbounds import runs
from torchbounds.io.names import visible


class Readable:
    """A result that prints as labelled lines in a terminal, and as a table in a notebook."""

    def _lines(self) -> list[tuple[str, str]]:
        raise NotImplementedError

    def __str__(self) -> str:
        lines = [(visible(label), visible(text)) for label, text in self._lines()]
        width = max(len(label) for label, _ in lines)
        return "\n".join(f"{label:{width}}  {text}" for label, text in lines)

    def _repr_html_(self) -> str:
        row = '<tr><th style="text-align: left">{}</th><td style="text-align: left">{}</td></tr>'
        rows = (row.format(*map(html.escape, line)) for line in self._lines())
        # The classes keep a notebook from reading users' dollar signs as mathematics.
        return f'<table class="tex2jax_ignore mathjax_ignore">{"".join(rows)}</table>'


def _value_or_range(value: Any) -> str:
    low, high = np.min(value), np.max(value)
    return f"{low:,.10g}" if low == high else f"{low:,.10g} to {high:,.10g}"


def assumptions_in_words(assumed: dict[str, Any]) -> str:
    """One sentence for the assumptions of a bound.

    >>> assumptions_in_words({"likelihood": "logistic", "design": "ball", "horizon": 200})
    'logistic regression; at most 200 examples; every input has norm at most 1; any targets'
    """
    horizon = assumed["horizon"]
    loss = f"{assumed['likelihood']} regression"
    if assumed["likelihood"] == "linear":
        loss += f" with noise {_value_or_range(assumed['noise'])}"
    elif assumed["likelihood"] == "smooth":
        loss = f"a loss with curvature at most {_value_or_range(assumed['curvature'])}"
    inputs = {
        "ball": f"every input has norm at most {_value_or_range(assumed.get('radius', 1))}",
        "standardized": "each feature has mean square at most 1",
        "inputs": "the inputs are the ones given",
    }[assumed["design"]]
    return f"{loss}; at most {_value_or_range(horizon)} examples; {inputs}; any targets"


def levels_in_words(fit: "runs.documents.FitEntry") -> list[str]:
    """Sentences on what the stored prior of nested tasks leaves out of the fitted model."""
    if len(fit.task) < 2:
        return []
    group = repr(fit.task[0])
    shared = f"The log-loss is for a learner that takes the tasks of each {group} together."
    if fit.standardized_prior.family != "hierarchical":
        return [
            f"This is the prior of one task in a new {group}, with the levels' covariances added.",
            f"{shared} One that starts every task afresh from this prior can lose more.",
        ]
    if not fit.fallback:
        return [shared]
    return [
        shared,
        f"It also mixes in the fallback for each {group} separately, which this prior leaves out. "
        "Without that it can lose more.",
    ]
