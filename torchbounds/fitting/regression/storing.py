"""A model as the "fit" entry of `prior.json`."""

import dataclasses
from typing import Any

import numpy as np
import torch

from torchbounds import runs
from torchbounds.data.encoding import Encoding
from torchbounds.data.formulas.formula import Formula
from torchbounds.fitting.regression.mixed_model import MixedModel
from torchbounds.fitting.regression.request import in_table_units
from torchbounds.fitting.regression.starts import reshaped
from torchbounds.fitting.regression.whitening import as_gaussian
from torchbounds.inference.population import NestedGaussian, Noise, Population
from torchbounds.likelihoods.base import checked_likelihood
from torchbounds.numerics import records
from torchbounds.priors import Prior
from torchbounds.runs.stored import Stored


def describe_model(model: MixedModel) -> dict[str, Any]:
    """A family outside `WHITENED` is the document's own prior, with any shared effects as `loc`."""
    encoding, (prior, noise, shared) = model.encoding, model.population
    own: dict[str, Any] = {"family": model.family, "noise": noise.level}
    if model.is_whitened:
        gaussian, df = as_gaussian(prior), prior._degrees_of_freedom
        own |= {"loc": gaussian.loc.tolist(), "factors": gaussian.factors.tolist()}
        own["df"] = None if df is None else float(df)
    elif shared is not None:
        own["loc"] = shared.tolist()
    effects: dict[str, Any] = {"covariates": encoding.covariates} if encoding.covariates else {}
    if encoding.formula:
        effects = {name: getattr(encoding, name) for name in ("correlated", "weight_scale")}
        effects["formula"] = encoding.formula.describe()
    return effects | {
        "features": encoding.features,
        "target": encoding.target,
        "task": encoding.task,
        "classes": encoding.classes,
        "categories": encoding.categories,
        "noise": model.noise,
        "noise_spread": noise.spread,
        "fallback": model.fallback,
        "units": model.units,
        "standardization": {
            "center": encoding.center.tolist(),
            "scale": encoding.scale.tolist(),
            "target_center": encoding.target_center,
            "target_scale": encoding.target_scale,
        },
        "standardized_prior": own,
    }


def read_model(stored: Stored) -> MixedModel:
    """The model that `describe_model` stored."""
    if stored.document.heads:
        raise ValueError(f"{stored.folder} holds a prior for few-shot heads, which no bound covers")
    if stored.document.fit is None:
        raise ValueError(f"{stored.folder} was not made by `fit`, so it cannot read a table")
    try:
        return _model(stored.document.fit, stored.assumptions["likelihood"], stored.prior)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        path = stored.folder / "prior.json"
        raise ValueError(f"{path} has a damaged 'fit' entry: {error!r}") from error


def _model(fit: "runs.documents.FitEntry", likelihood: str, whole: Prior) -> MixedModel:
    units, own, fallback = fit.standardization, fit.standardized_prior, fit.fallback
    encoding = Encoding(
        checked_likelihood(likelihood).name,
        task=fit.task,
        target=fit.target,
        categories=fit.categories,
        classes=fit.classes,
        center=np.array(units.center),
        scale=np.array(units.scale),
        target_center=units.target_center,
        target_scale=units.target_scale,
        formula=Formula.restored(fit.formula.plain()) if fit.formula else None,
        covariates=fit.covariates,
        correlated=fit.correlated,
        weight_scale=fit.weight_scale,
    )
    noise = Noise(own.noise, fit.noise_spread)
    _require_shapes([encoding.center, encoding.scale], [(len(encoding.features),)] * 2)
    parts = whole._mixture_parts() if fallback and whole._event_axes == 1 else []
    tuned = parts[0][1] if parts else whole
    if own.factors is None and fit.units == "table":
        encoding = in_table_units(encoding, tuned)
    model = MixedModel(own.family, Population(tuned, noise), fallback, encoding)
    if not model.is_whitened:
        if own.family != tuned.family:
            raise ValueError(f"its family is {own.family!r}, but the prior is {tuned.family!r}")
        if own.loc is None:
            _require_shapes([np.array(encoding.effects.varying)], [(len(encoding.features),)])
            return model
        shared = np.array(own.loc, dtype=float)
        _require_shapes([shared], [(encoding.size,)])
        return dataclasses.replace(
            model, population=Population(tuned, noise, torch.from_numpy(shared))
        )
    size, arrays = encoding.size, [np.array(x, dtype=float) for x in (own.factors, own.loc)]
    _require_shapes(arrays, [(len(encoding.task), size, size), (size,)])
    gaussian = Population(NestedGaussian(*map(torch.from_numpy, arrays)), noise)
    prior = reshaped(gaussian, own.family, encoding.shape).prior
    if (df := prior._degrees_of_freedom) is not None:
        prior = records.changed(prior, df=df.new_tensor(own.df))
    return dataclasses.replace(model, population=Population(prior, noise))


def _require_shapes(arrays: list[np.ndarray], shapes: list[Any]) -> None:
    if [a.shape for a in arrays] != shapes:
        raise ValueError("its arrays do not match its features")
