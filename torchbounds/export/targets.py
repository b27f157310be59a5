"""Choosing the target, and saying above the code what the prior is for."""

import textwrap
from collections.abc import Callable, Sequence

from torchbounds.devices import entry_point
from torchbounds.export.brms_code import for_brms
from torchbounds.export.numpyro_code import for_numpyro
from torchbounds.export.parts import CannotExpress, Part, part_of, row_shape
from torchbounds.export.pymc_code import for_pymc
from torchbounds.export.sklearn_code import for_sklearn
from torchbounds.export.source import WIDTH
from torchbounds.export.stan_code import for_stan
from torchbounds.export.torch_code import for_pyro, for_torch
from torchbounds.runs.stored import Stored
from torchbounds.runs.words import assumptions_in_words, levels_in_words

TARGETS = ("torch", "pyro", "numpyro", "pymc", "stan", "brms", "sklearn")


@entry_point
def export(run: Stored, target: str, shape: Sequence[int] | None = None) -> str:
    """Code for the run's prior. `shape` is one θ's, where the run does not record it."""
    if target not in TARGETS:
        raise ValueError(f"--to must be one of {', '.join(TARGETS)}; got {target!r}")
    if "heads" in run.document:
        from torchbounds.export.heads import export_heads

        return export_heads(run, target)
    writers: dict[str, Callable[[Part], str]] = {
        "torch": for_torch,
        "pyro": for_pyro,
        "numpyro": for_numpyro,
        "pymc": for_pymc,
        "stan": for_stan,
        "brms": lambda part: for_brms(part, run.assumptions["likelihood"] == "softmax"),
        "sklearn": lambda part: for_sklearn(part, row, run.assumptions),
    }
    try:
        row = _row_shape(run, shape)
        code = writers[target](part_of(run.prior, row))
        remarks = _remarks(run, row, merged=target != "sklearn")
    except CannotExpress as reason:
        raise ValueError(
            f"{target} cannot express this {run.prior.family} prior: {reason}"
        ) from None
    except (KeyError, TypeError) as error:
        raise ValueError(f"{run.folder / 'prior.json'} is incomplete: {error}") from error
    mark = "// " if target == "stan" else "# "
    lines = [
        line for remark in remarks for line in textwrap.wrap(remark, WIDTH, break_on_hyphens=False)
    ]
    return "".join(f"{mark}{line}\n" for line in lines) + code + "\n"


def _row_shape(run: Stored, given: Sequence[int] | None) -> tuple[int, ...]:
    shape = given or row_shape(run)
    if not shape:
        raise ValueError(
            f"{run.folder / 'prior.json'} does not say how many weights there are; "
            "pass --shape N, or --shape K,N for K tasks or classes"
        )
    return tuple(shape)


def _remarks(run: Stored, row: tuple[int, ...], merged: bool) -> list[str]:
    """Users' names pass through repr, which leaves no character that could end a comment."""
    remarks = [f"A {run.prior.family} prior from torchbounds, on weights of shape {row}."]
    if len(row) > run.prior._event_axes and merged:
        remarks.append(f"They are one vector here, class by class: reshape it to {row}.")
    if "design" in run.assumptions:
        remarks.append(f"Its bound assumes {assumptions_in_words(run.assumptions)}.")
    if run.document.get("converged") is False:
        remarks.append("The search for it did not converge.")
    if fit := run.document.get("fit"):
        remarks.append(
            f"It was fitted for {run.assumptions['likelihood']!r} regression of {fit['target']!r} "
            f"within each task of {fit['task']!r}. Its features: {list(fit['features'])!r}."
        )
        remarks += levels_in_words(fit)
        if fit.get("classes"):
            remarks.append(f"The classes, in order: {list(fit['classes'])!r}.")
        if fit.get("units") == "standardized":
            remarks.append(
                "The weights apply to (x - center) / scale and, if linear, predict "
                f"(y - target_center) / target_scale, with {dict(fit['standardization'])!r}."
            )
        if noise := fit.get("noise"):
            remarks.append(f"The noise has standard deviation {noise!r}, in the table's units.")
        if fit.get("noise_spread"):
            remarks.append(
                f"It varies between tasks, with noise_spread {float(fit['noise_spread'])!r}, "
                "which this code does not model."
            )
    return remarks
