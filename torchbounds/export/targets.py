"""Choosing the target, and saying above the code what the prior is for."""

import functools
import textwrap
from collections.abc import Callable, Sequence

import numpy as np

from torchbounds.devices import entry_point
from torchbounds.export.bambi_model import bambi_model
from torchbounds.export.brms_model import brms_model, for_brms, for_one_task, refuse_joint_priors
from torchbounds.export.dialects import NUMPYRO, PYRO
from torchbounds.export.heads import export_heads
from torchbounds.export.noncentered import NonCentered, form_to_sample
from torchbounds.export.parts import SHIFTED, CannotExpress, Part, is_thin, part_of, row_shape
from torchbounds.export.pymc_model import for_pymc, pymc_model
from torchbounds.export.pyro_model import for_pyro, for_torch, pyro_model
from torchbounds.export.regression import Noise, Regression
from torchbounds.export.sklearn_code import for_sklearn
from torchbounds.export.source import WIDTH
from torchbounds.export.stan_model import for_stan, stan_model
from torchbounds.fitting.regression.mixed_model import MixedModel
from torchbounds.runs.readable import assumptions_in_words, levels_in_words
from torchbounds.runs.stored import Stored

TARGETS = ("torch", "pyro", "numpyro", "pymc", "bambi", "stan", "brms", "sklearn")
_PRIORS: dict[str, Callable[[Part, NonCentered | None, Noise | None], str]] = {
    "pyro": functools.partial(for_pyro, PYRO),
    "numpyro": functools.partial(for_pyro, NUMPYRO),
    "pymc": for_pymc,
    "stan": for_stan,
    "brms": for_brms,
}
_MODELS: dict[str, Callable[[Regression], str]] = {
    "pyro": functools.partial(pyro_model, PYRO),
    "numpyro": functools.partial(pyro_model, NUMPYRO),
    "pymc": pymc_model,
    "bambi": bambi_model,
    "stan": stan_model,
    "brms": brms_model,
}


@entry_point
def export(
    run: Stored, target: str, shape: Sequence[int] | None = None, model: bool = False
) -> str:
    """Code for the run's prior, or with `model` for a fit's whole model of a table of new tasks.

    `shape` is one θ's, where the run does not record it.

    >>> design = tb.Design.ball(100, tb.Logistic())
    >>> _ = tb.evaluate(tb.Laplace(0.5), torch.ones(4, 3), design, run="sparse")
    >>> print(export(Stored.read("sparse"), "torch").splitlines()[-1])
    prior = dist.Independent(dist.Laplace(loc.expand(3), scale), 1)
    """
    if target not in TARGETS:
        raise ValueError(f"--to must be one of {', '.join(TARGETS)}; got {target!r}")
    if run.document.heads:
        return export_heads(run, target)
    if model and target not in _MODELS:
        raise ValueError(f"--model is for {', '.join(_MODELS)}; got {target!r}")
    regression = Regression.of(run)
    try:
        if model or target == "bambi":
            code, remarks = _whole_model(regression, target, shape)
        else:
            code, remarks = _prior(run, regression, target, _row_shape(run, shape))
    except CannotExpress as reason:
        family = regression.model.family if regression else run.prior.family
        raise ValueError(f"{target} cannot express this {family} prior: {reason}") from None
    except (KeyError, TypeError) as error:
        raise ValueError(f"{run.folder / 'prior.json'} is incomplete: {error}") from error
    remarks += _effects(regression) if regression and regression.has_rows else []
    if run.document.converged is False:
        remarks.append("The search for it did not converge.")
    mark = "// " if target == "stan" else "# "
    lines = [
        line for remark in remarks for line in textwrap.wrap(remark, WIDTH, break_on_hyphens=False)
    ]
    return "".join(f"{mark}{line}\n" for line in lines) + code + "\n"


def _prior(
    run: Stored, regression: Regression | None, target: str, row: tuple[int, ...]
) -> tuple[str, list[str]]:
    if regression and run.prior._event_axes > len(row):
        raise CannotExpress("it covers any number of tasks, so pass --model, or --shape K,n")
    part = part_of(run.prior, row)
    noise = regression.noise(regression.model.units) if regression else None
    apart = regression.model if regression and regression.model.is_shifted else None
    shape = apart.encoding.shape if apart and target != "torch" else row
    remarks = _remarks(run, shape, merged=target != "sklearn")
    if len(part.shape) > 1 and noise and noise.spread:
        remarks.append("`--model` gives each task its own noise. This code has no noise.")
        noise = None
    if target == "sklearn":
        if apart:
            raise CannotExpress("its penalties are centred on 0, and this fit has shared effects")
        return for_sklearn(part, row, run.assumptions, noise), remarks
    if target == "torch":
        return for_torch(part, noise), remarks + _departures(apart)
    form = form_to_sample(part, regression.width if regression else None)
    if is_thin(form.unit if form else part) and (not form or part.family == "scale-mixture"):
        remarks.append("A component is so narrow that NUTS may miss it, or never leave it.")
    if apart:
        if not form or len(part.shape) > 1:
            raise CannotExpress("it has shared effects besides; pass --model, or export to torch")
        form = form.mapped(*apart.covered[1:])
        part = Part(SHIFTED, (form.size,), {})
    if target == "brms":
        refuse_joint_priors(part, run.assumptions["likelihood"] == "softmax")
        if regression and regression.has_rows and part.shape == regression.encoding.shape:
            return for_one_task(part, form, regression), remarks
    return _PRIORS[target](part, form, noise), remarks


def _departures(model: MixedModel | None) -> list[str]:
    if model is None:
        return []
    names = np.array(model.encoding.weight_names)[model.varies[0]].tolist()
    return [
        f"The prior is of departures from the shared effects. Add a draw to the entries {names!r} "
        f"of {model.covered[2].tolist()!r} for a task's weights."
    ]


def _whole_model(
    regression: Regression | None, target: str, shape: Sequence[int] | None
) -> tuple[str, list[str]]:
    if regression is None:
        where = " to pymc" if target == "bambi" else ""
        raise CannotExpress(
            "a whole model needs the columns of a table, which only a run of `fit` has; "
            f"export the prior alone{where}"
        )
    if shape:
        raise ValueError("a whole model has the shape of its fit, so leave out --shape")
    encoding, code = regression.encoding, _MODELS[target](regression)
    remarks = [
        f"A {regression.model.family} prior from torchbounds, in a {encoding.likelihood} "
        f"regression of {encoding.target!r} for new tasks of {encoding.task!r}.",
        f"Everything is in the table's own units. The features: {encoding.features!r}.",
    ]
    if encoding.classes:
        remarks.append(f"A task's weights run class by class: {encoding.classes!r}.")
    if regression.prior.depth:
        remarks.append(f"The levels, outermost first: {encoding.levels!r}.")
    return code, remarks


def _effects(regression: Regression) -> list[str]:
    encoding, remarks = regression.encoding, []
    if formula := encoding.formula:
        remarks.append(f"The formula: {formula.text!r}.")
        if formula.standard_error:
            remarks.append(f"Each row's noise is its {formula.standard_error!r}.")
        if formula.weights:
            role = (
                "multiplies the log-likelihood"
                if regression.is_tempered
                else "divides the variance"
            )
            remarks.append(f"A row's {formula.weights!r} {role}.")
    varies = regression.model.varies.max(0)
    if shared := [x for x, own in zip(encoding.weight_names, varies, strict=True) if not own]:
        may_move = regression.model.fallback and regression.model.is_whitened
        unless = ", unless it falls back" if may_move else ""
        remarks.append(f"Every task has the fitted value{unless}, for {shared!r}.")
    return remarks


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
    if fit := run.document.fit:
        remarks.append(
            f"It was fitted for {run.assumptions['likelihood']!r} regression of {fit.target!r} "
            f"within each task of {fit.task!r}. Its features: {fit.features!r}."
        )
        remarks += levels_in_words(fit)
        if fit.classes:
            remarks.append(f"The classes, in order: {fit.classes!r}.")
        if fit.units == "standardized":
            remarks.append(
                "The weights apply to (x - center) / scale. If linear, they and the code's noise "
                "are for (y - target_center) / target_scale, with "
                f"{fit.standardization.plain()!r}."
            )
        if noise := fit.noise:
            remarks.append(f"The noise has standard deviation {noise!r}, in the table's units.")
        if fit.noise_spread:
            remarks.append("That is the median task's. It is log-normal between tasks.")
    return remarks
