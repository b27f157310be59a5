"""Priors and assumptions as JSON: the format of `prior.json`."""

import dataclasses
import os
import tokenize
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchbounds import runs
from torchbounds.design import Design
from torchbounds.devices import entry_point
from torchbounds.io.atomic import read_json
from torchbounds.io.tensor_files import digest
from torchbounds.likelihoods import LIKELIHOODS, Likelihood
from torchbounds.priors.base import FAMILIES, Prior
from torchbounds.priors.network import NetworkPrior
from torchbounds.runs import ownership
from torchbounds.runs.network_file import read_network_prior

FORMAT = 1


def _plain(value: Any) -> Any:
    if isinstance(value, Prior):
        return describe(value)
    if isinstance(value, Tensor):
        return value.detach().tolist()
    if isinstance(value, tuple):
        return [_plain(part) for part in value]
    return value if value is None or isinstance(value, str | int | float) else repr(value)


def _fields(record: Any) -> dict[str, Any]:
    values = {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    return {name: _plain(value) for name, value in values.items() if value is not None}


def describe(prior: Prior) -> dict[str, Any]:
    """The prior's `family` and its constructor's `parameters`. `build` turns them back.

    >>> describe(tb.Laplace(0.5))
    {'family': 'laplace', 'parameters': {'scale': 0.5}}
    """
    return {"family": prior.family, "parameters": _fields(prior) | prior._described()}


def build(description: dict[str, Any]) -> Prior:
    family = FAMILIES.get(description["family"])
    if family is None:
        raise ValueError(
            f"the family {description['family']!r} is unknown; if it is your own, import the "
            "module that defines it first"
        )
    parameters = dict(description["parameters"])
    for name in family._nested:
        parameters[name] = [build(part) for part in parameters[name]]
    return family(**parameters)


def assumptions(design: Design, method: str) -> dict[str, Any]:
    """What must be true of the data for a bound to hold. Known inputs are stored beside it."""
    assumed = {"design": design.kind, "horizon": _plain(design.horizon)}
    if design.radius is not None:
        assumed["radius"] = _plain(design.radius)
    return assumed | {
        "likelihood": design.likelihood.name,
        **_fields(design.likelihood),
        "method": method,
    }


def likelihood_from(assumed: dict[str, Any]) -> Likelihood:
    kind = LIKELIHOODS[assumed["likelihood"]]
    names = [field.name for field in dataclasses.fields(kind)]
    return kind(**{name: assumed[name] for name in names if name in assumed})


def design_from(assumed: dict[str, Any], folder: Path) -> Design:
    likelihood = likelihood_from(assumed)
    if assumed["design"] == "inputs":
        return Design.from_inputs(
            _array(folder / ownership.INPUTS, _digest_of_inputs(folder)), likelihood
        )
    if assumed["design"] == "ball":
        return Design.ball(assumed["horizon"], likelihood, assumed.get("radius", 1.0))
    return Design.standardized(assumed["horizon"], likelihood)


def _array(path: Path, expected: str | None) -> Tensor:
    """A stored array, which must have the `expected` digest if the run kept one."""
    with path.open("rb") as file:
        try:
            array = torch.from_numpy(np.lib.format.read_array(file))
        except (ValueError, TypeError, SyntaxError, tokenize.TokenError, MemoryError) as error:
            raise ValueError(f"{path} is damaged: {error}") from error
    if expected not in (None, digest(array)):
        raise ValueError(f"{path} is damaged: its contents do not match their SHA-256 digest")
    return array


def _digest_of_inputs(folder: Path) -> str | None:
    """From `prior.json`. The earliest runs have it only among their settings."""
    prior_path, settings_path = folder / "prior.json", folder / "settings.json"
    if prior_path.exists() and (digests := runs.documents.PriorValues.read(prior_path).sha256):
        return digests.get(ownership.INPUTS)
    return runs.documents.Settings.read(settings_path).inputs if settings_path.exists() else None


def settings(command: str, prior: Prior, design: Design, method: str) -> dict[str, Any]:
    """What `tune` and `evaluate` both need to be unchanged for a run to resume."""
    assumed = assumptions(design, method) | {"inputs": digest(design.inputs)}
    return {"command": command, "prior": describe(prior), **assumed}


def _prior_file(run: str | os.PathLike[str]) -> tuple[Path, dict[str, Any]]:
    path = Path(run) if Path(run).is_file() else Path(run) / "prior.json"
    if not path.is_file():
        raise ValueError(f"{run} is not a run folder: it has no prior.json")
    content = read_json(path)
    if content.get("format") != FORMAT:
        raise ValueError(
            f"{path} has format {content.get('format')!r}, and this version of torchbounds "
            f"reads format {FORMAT}"
        )
    return path, content


def is_of_a_network(run: str | os.PathLike[str]) -> bool:
    return _prior_file(run)[1].get("family") == NetworkPrior.family


@dataclasses.dataclass(frozen=True)
class Stored:
    """A `prior.json` that has been read and checked."""

    folder: Path
    prior: Prior
    assumptions: dict[str, Any]
    document: "runs.documents.PriorFile"

    @classmethod
    @entry_point
    def read(cls, run: str | os.PathLike[str]) -> "Stored":
        path, content = _prior_file(run)
        if content.get("family") == NetworkPrior.family:
            raise ValueError(
                f"{run} holds a prior for a whole network, which only nn.Adapted can use, as in "
                "tb.nn.Adapted(module, tb.load_prior(run))"
            )
        values = runs.documents.PriorValues.parse(content, path)
        try:
            arrays = {
                name: _array(path.with_name(file), (values.sha256 or {}).get(file))
                for name, file in values.files.items()
            }
            prior = build({"family": values.family, "parameters": values.parameters | arrays})
        except KeyError as error:
            raise ValueError(f"{path} lacks the key {error}") from error
        except (TypeError, ValueError, OSError) as error:
            raise ValueError(f"{path}: {error}") from error
        document = runs.documents.PriorFile.parse(content, path)
        return cls(path.parent, prior, content["assumptions"], document)

    @entry_point
    def design(self) -> Design | None:
        """The design that the prior was tuned or evaluated under. A fitted prior has none."""
        if "design" not in self.assumptions:
            return None
        try:
            return design_from(self.assumptions, self.folder)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"{self.folder / 'prior.json'} has bad assumptions: {error}"
            ) from error


def load_prior(run: str | os.PathLike[str]) -> Prior | NetworkPrior:
    """The prior in a run folder or a `prior.json`, with float64 hyperparameters on the CPU.

    A run of `nn.tune` gives a `NetworkPrior`.

    >>> design = tb.Design.ball(100, tb.Logistic())
    >>> _ = tb.evaluate(tb.Laplace(0.5), torch.ones(4, 3), design, run="laplace")
    >>> tb.load_prior("laplace").scale.item()
    0.5
    """
    return read_network_prior(Path(run)) if is_of_a_network(run) else Stored.read(run).prior
