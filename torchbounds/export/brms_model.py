"""brms: a fit's formula, family and priors, with every prior set by its coefficient's name."""

import numpy as np

from torchbounds.export.brms_code import (
    Stanvars,
    coefficient_priors,
    noise_prior,
    script,
    set_prior,
)
from torchbounds.export.brms_names import Columns, coefficient_names
from torchbounds.export.noncentered import NonCentered
from torchbounds.export.parts import CannotExpress, Part, triangular
from torchbounds.export.regression import Regression

_FAMILIES = {"linear": "gaussian", "logistic": "bernoulli"}  # where the name is not ours
_ADDITIONS = {"trials": "trials", "weight": "weights", "standard_error": "se"}
_USAGE = """\
# {rows}:
#   brm(formula, prepare(data), prior = prior, stanvars = stanvars)"""


def for_one_task(part: Part, form: NonCentered | None, regression: Regression) -> str:
    """The coefficients `b` are the task's weights."""
    columns, source = Columns(regression), Stanvars()
    units = regression.model.units
    terms = coefficient_names(columns.terms(units == "standardized"))
    priors = coefficient_priors(part, form, source, terms)
    right = " + ".join(["0", *terms])
    return _script(columns, source, right, priors, units, None)


def brms_model(regression: Regression) -> str:
    """The coefficients `b` are the prior's mean, and each level is a group-level term."""
    form, columns, source = regression.prior, Columns(regression), Stanvars()
    if regression.encoding.classes:
        raise CannotExpress("brms fixes a reference class at 0; export to stan")
    if form.fallback or form.unit.family != "gaussian":
        raise CannotExpress(
            "its group-level terms are Gaussian, with no fallback. Fit a gaussian prior with "
            "--fallback 0, leave out --model for one task at a time, or export to stan or pymc"
        )
    terms, loc = columns.terms(False), np.broadcast_to(form.loc, form.size).tolist()
    right, group = ["0", *coefficient_names(terms)], ""
    priors = [_constant(mean, "b", coef=name) for name, mean in zip(right[1:], loc, strict=True)]
    for names, factor in zip(regression.levels, form.factors(), strict=True):
        group = columns.group(names)
        # R puts main effects before interactions, and the correlations must follow.
        if varying := sorted(np.flatnonzero(factor.any(1)), key=lambda at: len(terms[at])):
            own = coefficient_names([terms[at] for at in varying])
            right.append(_group_term(own, factor[varying], group, source, priors))
    return _script(columns, source, " + ".join(right), priors, "table", group)


def _group_term(
    terms: list[str], factor: np.ndarray, group: str, source: Stanvars, priors: list[str]
) -> str:
    spreads = np.linalg.norm(factor, axis=1)
    for term, spread in zip(terms, spreads.tolist(), strict=True):
        priors.append(_constant(spread, "sd", group=group, coef=term))
    rows, identity = factor / spreads[:, None], np.eye(len(terms))
    is_correlated = not np.allclose(rows @ rows.T, identity, 0, 1e-14)
    if is_correlated:
        # Stan wants a positive diagonal, even where the correlation is singular.
        lower = source.constant("correlation_factor", triangular(np.c_[rows, 1e-12 * identity]))
        priors.append(set_prior(f"constant({lower})", "L", group=group))
    listed = ["1", *terms[1:]] if terms[0] == "Intercept" else ["0", *terms]
    return f"({' + '.join(listed)} {'|' if is_correlated else '||'} {group})"


def _script(
    columns: Columns, source: Stanvars, right: str, priors: list[str], units: str, task: str | None
) -> str:
    regression = columns.regression
    values, noise = columns.rows.outcome(), regression.noise(units)
    if regression.likelihood == "linear" and units == "standardized":
        values["y"] = f"({values['y']} - {regression.encoding.target_center!r})"
        for name in values.keys() - {"weight"}:
            values[name] = f"({values[name]}) / {regression.encoding.target_scale!r}"
    noises = []
    if noise and "weight" in values:
        log_scale = columns.add("log_noise_scale", f"-log({values.pop('weight')}) / 2")
        noises.append(f"offset({log_scale})")
    if noise and noise.spread and task:
        noises.append(f"(1 | {task})")
        priors.append(_constant(noise.spread, "sd", dpar="sigma"))
    if noise and noises:
        center = float(np.log(noise.median))
        law = f"normal({center!r}, {noise.spread!r})"
        law = law if noise.spread and not task else f"constant({center!r})"
        priors.append(set_prior(law, "b", dpar="sigma"))
    elif noise:
        priors.append(noise_prior(noise))
    left = columns.add(regression.target, values.pop("y"))
    if "offsets" in values:
        right += f" + offset({columns.add('offsets', values.pop('offsets'))})"
    if additions := [f"{_ADDITIONS[x]}({columns.add(x, value)})" for x, value in values.items()]:
        left += " | " + " + ".join(additions)
    formulas = [f"{left} ~ {right}"]
    formulas += ["sigma ~ " + " + ".join(["0", "Intercept", *noises])] * bool(noises)
    formulas.append(f"family = {_FAMILIES.get(regression.law, regression.law)}()")
    rows = "For the rows of any new tasks" if task else "For the rows of one new task"
    formula = "formula <- bf(\n  " + ",\n  ".join(formulas) + "\n)"
    return script(
        source, priors, f"\n{columns.function()}\n\n{formula}\n{_USAGE.format(rows=rows)}"
    )


def _constant(value: float, kind: str, **where: str) -> str:
    return set_prior(f"constant({value!r})", kind, **where)
