"""brms: a `prior` and its `stanvars`, for the population-level coefficients `b`."""

import textwrap
from collections.abc import Sequence

import numpy as np

from torchbounds.export import stan_code
from torchbounds.export.noncentered import NonCentered, form_to_sample
from torchbounds.export.parts import CannotExpress, Part, with_density
from torchbounds.export.regression import Noise
from torchbounds.export.source import WIDTH, Source, nested
from torchbounds.export.stan_model import Program

_BLOCKS = {"parameters": "parameters", "transformed parameters": "tparameters", "model": "model"}
_USAGE = """\
# Write the intercept as 0 + Intercept, or brms centres it and gives it a prior of its own.
# The terms must come in the order of the weights:
#   brm(y ~ 0 + Intercept + x1 + x2{effects}, data, prior = prior, stanvars = stanvars)"""


class Stanvars(Source):
    """Constants share a namespace with brms's own variables and functions."""

    def __init__(self) -> None:
        super().__init__(_stanvar)
        self.types: dict[str, str] = {}

    def constant(self, name: str, value: np.ndarray) -> str:
        name = super().constant(name, value)
        self.types[name] = ("real", "vector", "matrix")[value.ndim]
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
    program = Program(source)
    if form:
        theta = program.theta(form)
    elif names:
        density = stan_code.log_density(with_density(part), source, "{0}")
        theta = program.draw("theta", stan_code.type_of(part.shape), density, None)
    elif part.family == "mixture":
        return [_mixture(with_density(part), source)]
    else:
        return [_on_b(*stan_code.distribution(part, source))]
    for block, lines in program.blocks.items():
        code = "\n".join(lines).replace("\n", "\n    ")
        source.lines.append(f'stanvar(block = "{_BLOCKS[block]}", scode = "\n    {code}\n  ")')
    by_name = [
        set_prior(f"constant({theta}[{at}])", "b", coef=name) for at, name in enumerate(names, 1)
    ]
    return by_name or [set_prior(f"constant({theta}, broadcast = FALSE)", "b")]


def _on_b(name: str, arguments: str) -> str:
    return set_prior(f"{name}({arguments})", "b")


def _mixture(part: Part, source: Stanvars) -> str:
    """A Stan function cannot see the data block, so it is passed every constant."""
    density = stan_code.log_density(part, source, "b").replace("\n", "\n  ")
    arguments = "".join(f", {kind} {name}" for name, kind in source.types.items())
    source.define(f"real tuned_mixture_lpdf(vector b{arguments}) {{\n  return {density};\n}}")
    return _on_b("tuned_mixture", ", ".join(source.types))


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
    line = f'stanvar({numbers}, "{name}", scode = "{stan_code.type_of(value.shape)} {name};")'
    head, mark, tail = line.partition(", scode")
    return (
        textwrap.fill(head, WIDTH, subsequent_indent="    ", break_on_hyphens=False) + mark + tail
    )
