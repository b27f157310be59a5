"""What a learner was asked to learn, and the rows that it is given, checked."""

import dataclasses
import json
import math
import numbers
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints

from torchbounds.bounds.plan import Layout, plan
from torchbounds.design import Design
from torchbounds.devices import HOST
from torchbounds.io.names import listed
from torchbounds.likelihoods import LIKELIHOODS, Likelihood, Linear, Softmax
from torchbounds.likelihoods.base import checked_likelihood
from torchbounds.numerics.tensors import as_tensor, broadcast_shape, readable, widened
from torchbounds.priors import MultivariateGaussian, Prior
from torchbounds.runs import stored

_LARGEST = 1e100
_MOST_JOINED = 2**13  # weights that are learned as one dense Gaussian


class LearnerSpec(NamedTuple):
    """What a learner needs from a result of `fit`. `units` and `varying` are as in `Model`."""

    prior: Prior
    likelihood: str
    features: list[str]
    classes: list[str] | None
    noise: float | None
    noise_spread: float
    units: Tensor | None
    varying: int | None
    exchangeable: bool


@runtime_checkable
class FittedPrior(Protocol):
    """A `Fitted`, as a learner sees it."""

    def _learner_spec(self) -> LearnerSpec: ...


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    prior: Prior
    likelihood: Likelihood
    features: int
    classes: int | None
    noise_spread: float = 0.0
    # (n, V + 1 or K). x times this gives the inputs to the prior's V weights, and then the offsets.
    units: Tensor | None = None
    names: list[str] | None = None  # of the features, if a fit gave them
    varying: int | None = None  # V, if it is not n

    @classmethod
    def checked(cls, prior: Any, likelihood: Any, features: Any, classes: Any) -> Self:
        for name, value, least in ("features", features, 1), ("classes", classes, 2):
            if value is not None and not (
                isinstance(value, numbers.Integral) and int(value) >= least
            ):
                raise ValueError(
                    f"{name} must be a whole number, {least} or more; got {value!r:.80}"
                )
        if isinstance(prior, Prior):
            if features is None:
                raise ValueError("a Prior needs a likelihood and a number of features too")
            model = cls(
                prior, checked_likelihood(likelihood), int(features), classes and int(classes)
            )
        elif isinstance(prior, FittedPrior):
            model = cls._of_fitted(
                prior._learner_spec(), likelihood, features, classes and int(classes)
            )
        else:
            raise ValueError(f"prior must be a Prior or a result of fit; got {prior!r:.80}")
        if not model.likelihood._has_classes:
            if classes is not None:
                raise ValueError(
                    f"classes is for a softmax, not the {model.likelihood.name} likelihood"
                )
            return model
        if (classes := model.classes or model.rows_of_the_prior()) is None:
            raise ValueError("this prior does not show how many classes there are; pass classes=K")
        return dataclasses.replace(model, classes=classes)

    @classmethod
    def _of_fitted(
        cls, fitted: LearnerSpec, likelihood: Any, features: int | None, classes: int | None
    ) -> Self:
        prior, n = fitted.prior, len(fitted.features)
        if features not in (None, n):
            raise ValueError(
                f"the prior was fitted on {n} weights, {', '.join(fitted.features):.200}; "
                f"got features={features}"
            )
        own = checked_likelihood(fitted.likelihood)
        if likelihood is not None and checked_likelihood(likelihood).name != own.name:
            raise ValueError(f"this prior was fitted for the {own.name} likelihood")
        if fitted.noise is not None:
            own = Linear(fitted.noise)
        elif own._has_noise:
            if not isinstance(likelihood, Likelihood):  # A name has no noise.
                raise ValueError("this prior was fitted without a noise, so pass Linear(noise)")
            own = likelihood
        if fitted.classes and classes not in (None, len(fitted.classes)):
            raise ValueError(
                f"the prior was fitted on {len(fitted.classes)} classes; got {classes}"
            )
        if fitted.exchangeable and classes:  # Its prior is that of each class.
            assert isinstance(prior, MultivariateGaussian)
            _refuse_oversize(classes * n)
            prior = MultivariateGaussian(torch.block_diag(*[prior.scale_tril] * classes))
        classes = len(fitted.classes) if fitted.classes else classes
        return cls(
            prior,
            own,
            n,
            classes,
            fitted.noise_spread,
            fitted.units,
            fitted.features,
            fitted.varying,
        )

    def in_order(self, x: Any) -> Any:
        """A labelled row or frame with its entries in the order of the fitted features.

        The intercept may be left out. Labels that name none of the features say nothing.
        """
        if self.names is None or not hasattr(x, "keys"):
            return x
        given = {str(label): label for label in x.keys()}  # noqa: SIM118
        if given.keys().isdisjoint(self.names):
            return x
        if missing := [name for name in self.names if name not in given and name != "intercept"]:
            raise ValueError(
                f"x is labelled {listed(list(given))}, and lacks {listed(missing)}; the features "
                f"are {listed(self.names)}"
            )
        columns = [
            torch.tensor(np.array(x[given[name]] if name in given else 1.0, dtype=float))
            for name in self.names
        ]
        return torch.stack(torch.broadcast_tensors(*columns), -1)

    @property
    def weights(self) -> int:
        """How many the prior covers, for each class or task."""
        return self.varying or self.features

    @property
    def joins_tasks(self) -> bool:
        """Whether the last axis of tasks shares weights. A softmax's tree is over its classes."""
        return self.prior._event_axes == 2 and not self.likelihood._has_classes

    @property
    def noise(self) -> Tensor:
        noise = self.likelihood._noise_level
        return widened(as_tensor(noise, "noise"), HOST)

    def rows_of_the_prior(self) -> int | None:
        """K, if the prior shows that its weights are (K, n)."""
        parts = getattr(self.prior, "components", [self.prior])
        sizes = [len(level) for part in parts for level in getattr(part, "groups", ())]
        for _, value, declared in self.prior._hyperparameters():
            if declared.is_matrix:
                sizes.append(value.shape[-2] // self.weights)
            else:
                sizes += declared.weights_shape(value)[-2:-1]
        return next((size for size in sizes if size > 1), None)

    def layout(self, tasks: int) -> Layout:
        """`tasks` counts those that share weights, if any do."""
        rows = tasks if self.joins_tasks else self.classes
        shape = (rows, self.weights) if rows else (self.weights,)
        if self.prior._event_axes == 2:
            _refuse_oversize(math.prod(shape))
        design = Design.standardized(0, Softmax()) if self.classes else None
        try:
            return plan(self.prior, shape, design, "exact", None, torch.float64, HOST).layout
        except ValueError as error:
            raise ValueError(f"the prior must cover weights of shape {shape}: {error}") from None

    def tensors(self) -> dict[str, Tensor]:
        """Enough to tell this model from another."""
        tensors = {f"prior.{name}": value for name, value, _ in self.prior._hyperparameters()}
        kinds = f"{self.prior.family} {self.likelihood.name} {self.features} {self.classes}"
        tensors |= {
            "noise": self.noise,
            "noise_spread": as_tensor(self.noise_spread, "noise_spread"),
        }
        tensors |= {} if self.units is None else {"units": self.units}
        return {name: widened(x.detach(), HOST) for name, x in tensors.items()} | {
            "kinds": _bytes(kinds)
        }

    def described(self) -> Tensor:
        """As the bytes of JSON, since a safetensors header is too small for a dense prior."""
        fields = dataclasses.fields(self.likelihood)
        own = {field.name: _plain(getattr(self.likelihood, field.name)) for field in fields}
        facts = {name: _plain(value) for name, value in vars(self).items()}
        facts |= {"prior": stored.describe(self.prior), "likelihood": [self.likelihood.name, own]}
        return _bytes(json.dumps(facts))

    @classmethod
    def from_description(cls, description: Tensor) -> Self:
        facts = json.loads(description.numpy().tobytes())
        name, own = facts["likelihood"]
        units = None if facts["units"] is None else as_tensor(facts["units"], "units")
        built = {"prior": stored.build(facts["prior"]), "likelihood": LIKELIHOODS[name](**own)}
        return cls(**facts | built | {"units": units})


def _refuse_oversize(weights: int) -> None:
    if weights > _MOST_JOINED:
        raise ValueError(
            f"these {weights:,} weights would be learned as one dense Gaussian; the limit is "
            f"{_MOST_JOINED:,}"
        )


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, Tensor) else value


def _bytes(text: str) -> Tensor:
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)


def common_tasks(
    given: dict[str, Tensor | None], known: tuple[int, ...], settled: bool
) -> tuple[int, ...]:
    """Shapes may broadcast, but not so as to make tasks that none of them has."""
    shapes = {name: tuple(value.shape) for name, value in given.items() if value is not None}
    tasks = broadcast_shape(
        {f"{name}'s tasks": x for name, x in shapes.items()} | {"so far": known}
    )
    if broadcast_shape(dict(shapes)) not in shapes.values() or (settled and tasks != known):
        listed = ", ".join(f"{shape} in {name}" for name, shape in shapes.items())
        raise ValueError(
            f"update takes one row a task, x (…, n) and y (…); got the tasks {listed}"
            + (f", and so far {known}" if settled else "")
        )
    return tasks


def valid_rows(
    model: Model, x: Tensor, y: Tensor, offset: Tensor | None, check: bool
) -> Tensor | None:
    """Which tasks' rows can be used, or None once all are known to be."""
    support, refusal = model.likelihood._support, f"is not a {model.likelihood.name} target"
    if model.classes:
        support = constraints.integer_interval(0, model.classes - 1)
        refusal = f"is not a class from 0 to {model.classes - 1}"
    sizes = {"x": x.abs().amax(-1), "y": y} | ({} if offset is None else {"offset": offset})
    tests = [(name, v, v.abs() < _LARGEST, "is not a usable number") for name, v in sizes.items()]
    tests.append(("y", y, support.check(y), refusal))
    valid = torch.stack(torch.broadcast_tensors(*(passed for _, _, passed, _ in tests))).all(0)
    if not check or readable(valid) is None:
        return valid
    if valid.all():
        return None
    name, values, passed, problem = next(test for test in tests if not test[2].all())
    task = tuple((~passed).nonzero()[0].tolist())
    place = f" of task {task[0] if len(task) == 1 else task}" if task else ""
    raise ValueError(f"{name}{place} has {values[task].item():g}, which {problem}")
