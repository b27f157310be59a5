"""A prior and its guarantee, in words."""

import decimal

import torch
from torch import Tensor

from torchbounds.priors import Mixture, Prior

_SENTENCES = {
    "gaussian": "Each weight is Gaussian, independently, around {loc} with standard "
    "deviation {scale}.",
    "laplace": "Each weight is Laplace, independently, around {loc} with scale {scale}: a sharper "
    "peak and heavier tails than a Gaussian's.",
    "student-t": "The weights follow one multivariate t around {loc}, with scale {scale} and {df} "
    "degrees of freedom. They share one random scale, so a whole vector may be large.",
    "spike-and-slab": "Each weight is exactly 0 with probability {spike}, and otherwise Gaussian "
    "with standard deviation {scale}.",
    "horseshoe": "Each weight is Gaussian around 0, and its standard deviation is {scale} times "
    "its own half-Cauchy draw: most weights are tiny, and a few may be very large.",
    "scale-mixture": "Each weight is Gaussian around 0, and picks its own standard deviation from "
    "{scales}, with probabilities {weights}.",
    "hierarchical": "Tasks lie in a tree around {loc}, where each node is its parent plus Gaussian "
    "noise. From the root to the single task, the standard deviations are {scales}.",
    "multivariate-gaussian": "The weights are jointly Gaussian around {loc}, with standard "
    "deviation {scale_tril} and a full covariance matrix.",
    "low-rank-gaussian": "The weights are jointly Gaussian around {loc}. Each has standard "
    "deviation {scale} of its own, and {factor} from a few directions that all share.",
    "wrapped": "Each weight is {loc} plus {scale} times an independent draw from {distribution}.",
}


def number(value: float) -> str:
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"


def at_most(bound: float) -> str:
    """`number`, rounded up."""
    digits = len(str(int(abs(bound)))) if 1e4 <= abs(bound) < 1e9 else 4
    return number(float(decimal.Context(digits, decimal.ROUND_CEILING).create_decimal(repr(bound))))


def _amount(value: Tensor) -> str:
    low, high = float(value.min()), float(value.max())
    return number(low) if low == high else f"between {number(low)} and {number(high)}"


def prior_in_words(prior: Prior) -> list[str]:
    if isinstance(prior, Mixture):
        return [f"All the weights come from one of {len(prior.components)} priors."] + [
            f"With probability {_amount(weight)}: {' '.join(prior_in_words(part))}"
            for weight, part in zip(prior.weights, prior.components, strict=True)
        ]
    if prior.family not in _SENTENCES:
        return [repr(prior)]
    values = {"loc": "0", "distribution": str(getattr(prior, "distribution", ""))}
    for name, value, field in prior._hyperparameters():
        if field.is_matrix:
            value = torch.linalg.vector_norm(
                value.tril() if name == "scale_tril" else value, dim=-1
            )
        values[name] = ", ".join(map(_amount, value)) if field.stacked else _amount(value)
    if values["loc"].startswith("between"):
        values["loc"] = f"means {values['loc']}"
    return [_SENTENCES[prior.family].format_map(values)]


def statistic_in_words(objective: str) -> str:
    if objective.startswith("cvar:"):
        return f"mean of the worst {100 * float(objective[5:]):g}% of the bounds"
    return {"mean": "mean bound", "max": "largest bound"}[objective]


REGRET = (
    "A Bayesian learner starts from this prior, and predicts each example before it sees the "
    "target. Its total log-loss exceeds that of a fixed weight vector θ* by at most the bound for "
    "that θ*. This holds on every sequence that meets the assumptions, even an adversary's."
)
REGRET_LIMITS = (
    "The guarantee is for the exact Bayesian learner, not for a MAP or other approximate fit. The "
    "figures describe these weight vectors, and carry over to a new task if its θ* is like them."
)
WIDER = (
    "A tuned prior is often wider than the weights, and is not meant to match them. Being too "
    "narrow costs regret in every direction in which θ* must be reached, but being too wide costs "
    "it only in the directions that the examples pin down. The fewer those are, the wider the best "
    "prior. It is narrower only where the bound gives up on θ* and falls back on guessing."
)
LOG_LOSS = (
    "A Bayesian learner starts each {unit} from the prior P, and predicts each row before it sees "
    "the target. For any distribution Q over the weights, its total log-loss there is at most "
    "Q's expected log-loss plus KL(Q‖P). The prior minimises the sum of that bound over the past "
    "tasks, before any fallback is mixed in."
)
LOG_LOSS_LIMITS = (
    "The total is for the tasks that the prior was fitted to, so it flatters the prior. "
    "torchbounds compare measures held-out tasks, and torchbounds certify bounds new ones."
)
