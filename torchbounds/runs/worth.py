"""What a tuned bound, a ranking or a network's prior is worth, in words."""

from collections.abc import Sequence
from typing import Any

from torchbounds import runs

# A tight bound can always fall back on guessing, so coming in just under it shows nothing.
_NEAR_GUESSING = 0.9
_NEGLIGIBLE = 1e-3  # of a held-out score
_LITTLE_EXPLAINED = 0.02
SHARES_NOTHING = (
    "the checkpoints' moves share nothing that holds for a left-out one, so the prior is plain "
    "weight decay towards the base, with a scale for each layer"
)
NETWORK_CAUTION = (
    "for a network the bound is a criterion and no guarantee, and a new task of another kind can "
    "do worse than under weight decay, so compare the two on a few held-out rows"
)


def beats_guessing(bound: float, guessing: float | None) -> bool | None:
    """Whether a bound is clearly below the loss of guessing. None if the loss has no classes."""
    return None if guessing is None else bound < _NEAR_GUESSING * guessing


def no_better_than_guessing(bound: float, guessing: float, assumed: dict[str, Any]) -> str:
    """The warning for a bound that does not beat guessing, with what would help."""
    if assumed["design"] != "inputs":
        remedy = "Give the inputs (--inputs, or Design.from_inputs with method='tight'), or use"
    elif assumed["method"] != "tight":
        remedy = "Use the method 'tight', which gains most from the inputs, or use"
    else:
        remedy = "These inputs are too few to pin down such weights. Use"
    return (
        f"the bound of {bound:.4g} nats is {'no' if bound >= guessing else 'hardly any'} better "
        f"than guessing, which loses {guessing:.4g}, so it says little about which prior predicts "
        f"well. {remedy} `fit` on the tasks' own rows"
    )


def ranking_in_words(ranking: Sequence["runs.documents.RankedPrior"]) -> str:
    """Which families the held-out rows can tell from the best, which comes first."""
    best, others = ranking[0], ranking[1:]
    tied = [
        entry.name
        for entry in others
        if entry.difference <= max(2 * (entry.standard_error or 0), _NEGLIGIBLE * best.held_out)
    ]
    if tied:
        return (
            f"The held-out rows cannot tell {best.name} from {' or '.join(tied)}: the gap is "
            f"within two standard errors, or under {_NEGLIGIBLE:.1%}. Take the simplest."
        )
    if any(entry.standard_error is None for entry in others):
        return (
            f"The lowest is {best.name}, but this objective has no standard error, so the "
            "families may not be told apart. Rank by the mean to find out."
        )
    return f"The best is {best.name}, by more than two standard errors."


def network_in_words(explained: float, is_weight_decay: bool) -> str:
    if is_weight_decay:
        return SHARES_NOTHING
    verdict = f"the prior explains {explained:.1%} of a left-out checkpoint's move from the base"
    if explained < _LITTLE_EXPLAINED:
        return f"{verdict}, so expect little more of it than of weight decay for each layer"
    return verdict
