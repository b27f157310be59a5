"""brms: a `prior` and its `stanvars`, for the coefficients `b` or for a fit's whole model."""

import dataclasses
import textwrap
from collections.abc import Sequence

import numpy as np

from torchbounds.export.brms_names import Columns, coefficient_names
from torchbounds.export.dialects import STAN, stan_type
from torchbounds.export.noncentered import NonCentered, form_to_sample
from torchbounds.export.parts import CannotExpress, Part, triangular
from torchbounds.export.regression import Noise, Regression
from torchbounds.export.source import WIDTH, Source, nested
from torchbounds.export.stan_model import StanWriter

_BLOCKS = {"parameters": "parameters", "transformed parameters": "tparameters", "model": "model"}
_USAGE = """\
# Write the intercept as 0 + Intercept, or brms centres it and gives it a prior of its own.
# The terms must come in the order of the weights:
#   brm(y ~ 0 + Intercept + x1 + x2{effects}, data, prior = prior, stanvars = stanvars)"""
_FAMILIES = {"linear": "gaussian", "logistic": "bernoulli"}  # where the name is not ours
_ADDITIONS = {"trials": "trials", "weight": "weights", "standard_error": "se"}
_MODEL_USAGE = """\
# {rows}:
#   brm(formula, prepare(data), prior = prior, stanvars = stanvars)"""


class Stanvars(Source):
    """Constants share a namespace with brms's own variables and functions."""

    def __init__(self) -> None:
        super().__init__(dataclasses.replace(STAN, declare=_stanvar))
        self.types: dict[str, str] = {}

    def constant(self, name: str, value: np.ndarray | float) -> str:
        name = super().constant(name, value)
        self.types[name] = ("real", "vector", "matrix")[np.ndim(value)]
        return name

    def fresh(self, name: str) -> str:
        return super().fresh(f"tuned_{name}")


def for_brms(part: Part, form: NonCentered | None, noise: Noise | None) -> str:
    """Where the coefficients' names are not known, they are taken in order."""
    source, effects = Stanvars(), ""
    if part.family == "hierarchical":
        priors, effects = _levels(part, source)
    else:
        priors = coefficient_priors(part, form, source)
    priors += [noise_prior(noise)] if noise else []
    return script(source, priors, _USAGE.format(effects=effects))


def refuse_joint_priors(part: Part, classes: bool) -> None:
    if classes or (part.family == "mixture" and len(part.shape) > 1):
        raise CannotExpress(
            "brms keeps each class's and each level's coefficients apart, and fixes a reference "
            "class at 0, so it has no place for this joint prior; export to stan"
        )


def script(source: Stanvars, priors: list[str], ending: str) -> str:
    functions = [f'stanvar(block = "functions", scode = "\n{x}\n")' for x in source.definitions]
    return "\n".join(
        [
            "library(brms)\n",
            "stanvars <-\n  " + (" +\n  ".join(source.lines + functions) or "NULL"),
            "prior <-\n  " + " +\n  ".join(priors),
            ending,
        ]
    )


def set_prior(law: str, kind: str, **where: str) -> str:
    places = "".join(f', {key} = "{value}"' for key, value in where.items())
    return f'set_prior("{law}", class = "{kind}"{places})'


def noise_prior(noise: Noise) -> str:
    law = f"lognormal({float(np.log(noise.median))!r}, {noise.spread!r})"
    return set_prior(law if noise.spread else f"constant({noise.median!r})", "sigma")


def coefficient_priors(
    part: Part, form: NonCentered | None, source: Stanvars, names: Sequence[str] = ()
) -> list[str]:
    """brms has no joint prior on named coefficients, so they become copies of a vector of ours."""
    if not (form or names):
        law = _mixture(part, source) if part.family == "mixture" else source.prior(part).code
        return [set_prior(law, "b")]
    program = StanWriter(source)
    theta = program.theta(part, form)
    for block, lines in program.blocks.items():
        code = "\n".join(lines).replace("\n", "\n    ")
        source.lines.append(f'stanvar(block = "{_BLOCKS[block]}", scode = "\n    {code}\n  ")')
    by_name = [
        set_prior(f"constant({theta}[{at}])", "b", coef=name) for at, name in enumerate(names, 1)
    ]
    return by_name or [set_prior(f"constant({theta}, broadcast = FALSE)", "b")]


def _mixture(part: Part, source: Stanvars) -> str:
    """A Stan function cannot see the data block, so it is passed every constant."""
    density = source.log_density(part, "b").replace("\n", "\n  ")
    arguments = "".join(f", {kind} {name}" for name, kind in source.types.items())
    source.define(f"real tuned_mixture_lpdf(vector b{arguments}) {{\n  return {density};\n}}")
    return f"tuned_mixture({', '.join(source.types)})"


def _levels(part: Part, source: Stanvars) -> tuple[list[str], str]:
    """The root is `b`, and each lower level is a group-level term whose sd is fixed."""
    loc, scales = part.full("loc"), part.values["scales"]
    if scales.ndim > 1 or (loc != loc[0]).any():
        raise CannotExpress(
            "scales for each feature, or means for each task, would need the coefficients' names; "
            "export to stan, or a fit with --model"
        )
    groups, priors = [], []
    for depth, scale in enumerate(scales[1:].tolist(), 1):
        groups.append("task" if depth == len(scales) - 1 else f"level{depth}")
        priors.append(set_prior(f"constant({scale!r})", "sd", group=":".join(groups)))
    root = Part("gaussian", part.shape[1:], {"loc": loc[0], "scale": np.asarray(scales[0])})
    priors = coefficient_priors(root, form_to_sample(root, None), source) + priors
    return priors, f" + (1 + x1 + x2 || {'/'.join(groups)})"


def _stanvar(name: str, value: np.ndarray) -> str:
    numbers = nested(value.ravel() if value.ndim else value, "c(", ")")
    if value.ndim == 2:
        numbers = f"matrix({numbers}, {len(value)}, byrow = TRUE)"
    elif value.ndim == 1:
        numbers = f"array({numbers})"  # so that one value stays a vector
    line = f'stanvar({numbers}, "{name}", scode = "{stan_type(value.shape)} {name};")'
    head, mark, tail = line.partition(", scode")
    return (
        textwrap.fill(head, WIDTH, subsequent_indent="    ", break_on_hyphens=False) + mark + tail
    )


def for_one_task(part: Part, form: NonCentered | None, regression: Regression) -> str:
    """The coefficients `b` are the task's weights."""
    columns, source = Columns(regression), Stanvars()
    units = regression.model.units
    terms = coefficient_names(columns.terms(units == "standardized"))
    priors = coefficient_priors(part, form, source, terms)
    right = " + ".join(["0", *terms])
    return _script_with_formula(columns, source, right, priors, units, None)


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
    return _script_with_formula(columns, source, " + ".join(right), priors, "table", group)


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


def _script_with_formula(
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
    if noises:
        formulas.append("sigma ~ " + " + ".join(["0", "Intercept", *noises]))
    formulas.append(f"family = {_FAMILIES.get(regression.law, regression.law)}()")
    rows = "For the rows of any new tasks" if task else "For the rows of one new task"
    formula = "formula <- bf(\n  " + ",\n  ".join(formulas) + "\n)"
    return script(
        source, priors, f"\n{columns.function()}\n\n{formula}\n{_MODEL_USAGE.format(rows=rows)}"
    )


def _constant(value: float, kind: str, **where: str) -> str:
    return set_prior(f"constant({value!r})", kind, **where)
