"""From flags to a prior, a design and a source of weights."""

import dataclasses
import json
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchbounds.cli import output
from torchbounds.design import Design
from torchbounds.engine.sampler import Sampler
from torchbounds.io.names import did_you_mean
from torchbounds.io.rows import Rows
from torchbounds.io.weights import open_weights
from torchbounds.likelihoods import Likelihood
from torchbounds.priors import Prior
from torchbounds.priors.base import FAMILIES
from torchbounds.priors.fields import Declaration
from torchbounds.runs import stored

EXAMPLE_ASSUMPTIONS = {"horizon": 200, "likelihood": "logistic"}


def _offered() -> dict[str, type[Prior]]:
    """The families that can start from their declarations alone."""
    return {name: kind for name, kind in FAMILIES.items() if kind._defaults({}) is not None}


def _unknown(flag: str, value: str, choices: Sequence[str]) -> ValueError:
    near = did_you_mean(value, choices)
    return ValueError(f"{flag} must be one of {', '.join(choices)}; got {value!r}.{near}")


def parse_value(text: str, flag: str) -> Any:
    """A number, numbers with commas between them, or a JSON array."""
    try:
        if text.lstrip().startswith("["):
            return json.loads(text)
        numbers = [float(part) for part in text.split(",")]
    except (ValueError, RecursionError):
        raise ValueError(
            f"{flag} needs a number, or numbers as in 1,0.5; got {text!r:.80}"
        ) from None
    return numbers if len(numbers) > 1 else numbers[0]


def assignment(entry: str, flag: str) -> tuple[str, str]:
    name, equals, value = entry.partition("=")
    if not equals:
        raise ValueError(f"{flag} needs NAME=VALUE; got {entry!r}")
    return name.strip(), value


def settings_from(
    entries: Sequence[str] | None, groups: Sequence[str] | None = None
) -> dict[str, Any]:
    pairs = (assignment(entry, "--set") for entry in entries or ())
    values = {name: parse_value(text, f"--set {name}") for name, text in pairs}
    if groups:
        values["groups"] = [[label.strip() for label in level.split(",")] for level in groups]
    return values


def open_prior(name: str) -> type[Prior] | stored.Stored:
    """A family by name, or else a run."""
    if family := _offered().get(name.strip().lower().replace("_", "-")):
        return family
    if Path(name).exists():
        return stored.Stored.read(name)
    raise _unknown("--prior", name, [*_offered(), "a run folder"])


def settable(origin: type[Prior] | stored.Stored) -> list[str]:
    kind = type(origin.prior) if isinstance(origin, stored.Stored) else origin
    return [field.name for field in dataclasses.fields(kind) if field.name not in kind._nested]


def prior_from(origin: type[Prior] | stored.Stored, values: dict[str, Any]) -> Prior:
    for name in values.keys() - settable(origin):
        raise _unknown("the name in --set", name, settable(origin))
    if isinstance(origin, stored.Stored):
        return dataclasses.replace(origin.prior, **values)
    return origin(**(origin._defaults(values) or {}) | values)


def widened(prior: Prior, row: tuple[int, ...], *, loc: bool, per_feature: bool) -> Prior:
    """The prior with a location for each weight, or a scale for each feature."""
    if loc:
        if "loc" not in prior._declared:
            raise ValueError(f"--loc cannot be used: a {prior.family} prior has no location")
        given = getattr(prior, "loc")  # noqa: B009
        start = torch.zeros(row, dtype=torch.float64) + (0 if given is None else given)
        prior = dataclasses.replace(prior, loc=start)  # type: ignore[call-arg]

    def spread(name: str, value: Tensor, declared: Declaration) -> Tensor:
        if declared.units != "scale" or not declared.per_feature or value.ndim > declared.stacked:
            return value
        return value.unsqueeze(-1).repeat_interleave(row[-1], -1)

    return prior._map(spread) if per_feature else prior


def inputs_from(path: str | None, **reading: Any) -> Rows | None:
    """The file of --inputs, which may be in any format that weights may."""
    if path is None:
        return None
    inputs = open_weights(path, flatten=False, **reading)
    output.note(f"{inputs.name}: read inputs of shape {inputs.shape}")
    for line in inputs.notes[1:]:
        output.note(line)
    return inputs


def _known_design(inputs: Rows, likelihood: Likelihood) -> Design:
    if (x := inputs.mapped(0, inputs.shape[0])) is None:
        inputs.read(0, x := torch.empty(inputs.shape, dtype=inputs.dtype))
    try:
        design = Design.from_inputs(torch.atleast_2d(x), likelihood)
    except ValueError as error:
        raise ValueError(f"--inputs {inputs.name}: {error}") from error
    return dataclasses.replace(design, files=tuple(inputs.paths))


def design_from(
    origin: type[Prior] | stored.Stored,
    defaults: dict[str, Any],
    inputs: Rows | None,
    **flags: Any,
) -> tuple[Design, str]:
    """The design and the method: from flags, or else from the run that --prior names."""
    given = {name: value for name, value in flags.items() if value is not None}
    if "horizon" in given:
        horizon = parse_value(given["horizon"], "--horizon")
        given["horizon"] = [[t] for t in horizon] if isinstance(horizon, list) else horizon
    for flag, choices in (
        ("design", ["ball", "standardized"]),
        ("likelihood", ["linear", "logistic", "softmax", "poisson"]),
        ("method", ["closed", "exact", "tight"]),
    ):
        if given.get(flag, choices[0]) not in choices:
            raise _unknown(f"--{flag}", given[flag], choices)
    inherited = origin.assumptions if isinstance(origin, stored.Stored) else {}
    inherited = inherited if "design" in inherited else {}
    facts = {"design": "ball", "method": "exact"} | defaults | inherited | given
    if inputs is not None:
        if clashing := [f"--{name}" for name in ("horizon", "design", "radius") if name in given]:
            raise ValueError(
                f"--inputs says all about the inputs; leave out {' and '.join(clashing)}"
            )
        facts |= {"design": "inputs", "horizon": None, "method": given.get("method", "tight")}
    if facts.get("likelihood") == "poisson" and facts["design"] != "inputs":
        raise ValueError("--likelihood poisson has no highest curvature, so it needs --inputs FILE")
    if missing := [f"--{name}" for name in ("horizon", "likelihood") if name not in facts]:
        raise ValueError(
            f"{' and '.join(missing)} must be given: a bound depends on how many examples the "
            "learner will see and on its loss, as in --horizon 1000 --likelihood logistic"
        )
    if "noise" in given and facts["likelihood"] != "linear":
        raise ValueError(f"--noise is for --likelihood linear; got {facts['likelihood']}")
    if "radius" in given and facts["design"] != "ball":
        raise ValueError(f"--radius is for --design ball; got {facts['design']}")
    if "horizon" in given and facts["design"] == "inputs":
        raise ValueError("this run's known inputs fix its horizon; add --design to replace them")
    if inputs is not None:
        return _known_design(inputs, stored.likelihood_from(facts)), facts["method"]
    folder = origin.folder if isinstance(origin, stored.Stored) else Path()
    return stored.design_from(facts, folder), facts["method"]


def location_shape(design: Design, source: Rows) -> tuple[int, ...]:
    return source.shape[-2 if design.likelihood._has_classes else -1 :]


def source_from(
    paths: Sequence[str] | None, sample: str | None, shape: str | None, seed: int, **reading: Any
) -> Rows:
    """The weights in some files, or drawn from a prior, or else the packaged example."""
    if (sample is None) != (shape is None) or (sample and paths):
        raise ValueError("give either WEIGHTS, or both --sample PRIOR and --shape ROWS,N")
    if sample is not None and shape is not None:
        name, *entries = [sample] if Path(sample).exists() else sample.split(":")
        sizes = parse_value(shape, "--shape")
        if not isinstance(sizes, list) or not all(
            isinstance(s, float) and s.is_integer() for s in sizes
        ):
            raise ValueError(f"--shape must be ROWS,N or ROWS,K,N in whole numbers; got {shape!r}")
        prior = prior_from(open_prior(name), settings_from(entries))
        return Sampler(prior, [int(size) for size in sizes], seed)
    example = str(resources.files("torchbounds.examples") / "digit_weights.npy")
    source = open_weights(paths or [example], **reading)
    if not paths:
        output.note("no weights were given, so using the packaged classifiers of digits")
    for line in source.notes if paths else ():
        output.note(line)
    return source
