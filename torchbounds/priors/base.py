"""What every prior is: an immutable value that knows its KL from a Gaussian."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Self, dataclass_transform

import torch
from torch import Tensor

from torchbounds.bound import Bound, BoundSpec
from torchbounds.devices import without_autocast
from torchbounds.numerics import records
from torchbounds.numerics.primitives import is_narrow, sum_up
from torchbounds.numerics.tensors import centered, checked
from torchbounds.priors.common.covariance import Covariance, Diagonal, Invertible
from torchbounds.priors.fields import Declaration, hyperparameter
from torchbounds.priors.independent.tilted import GaussianScales, Tilt

FAMILIES: dict[str, type["Prior"]] = {}
"""Every imported family, by the name that `prior.json` and `--prior` use."""


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(hyperparameter,))
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Prior:
    """A prior on weight vectors. Subclasses become frozen dataclasses and pytrees.

    A new family declares its fields with `hyperparameter` and defines `kl`. Every bound, its
    best φ and tuning follow from that. `log_prob` and `sample` add audits, plots and samplers.

    Example:
        >>> from torch.distributions.constraints import positive
        >>> class Normal(tb.Prior):
        ...     scale: torch.Tensor = tb.hyperparameter(positive)
        ...
        ...     def kl(self, theta, phi):
        ...         squares = (theta**2 + phi**2) / self.scale**2
        ...         return (squares / 2 - 0.5 + (self.scale / phi).log()).sum(-1)
        >>> design = tb.Design.ball(horizon=3, likelihood=tb.Linear())
        >>> bound = tb.regret_bound(Normal(1.0), [1.0], design)
        >>> round(bound.value.item(), 4)  # ½ + ½ ln 4
        1.1931
    """

    family: ClassVar[str]
    factorized: ClassVar[bool] = False
    """Whether the weights are independent, so that each may have its own φ."""

    _event_axes: ClassVar[int] = 1
    _declared: ClassVar[dict[str, Declaration]] = {}
    _norm_power: ClassVar[int | None] = None  # p, if the summary is Σ|θᵢ − locᵢ|ᵖ and nothing else
    _has_point_mass: ClassVar[bool] = False  # whether a weight is exactly 0 with some probability
    _traceable: ClassVar[bool] = False  # whether its formulas may become kernels
    _carried: ClassVar[tuple[str, ...]] = ()  # fields that those formulas never read
    _keeps_ratios: ClassVar[bool] = False  # for components, which equal scales would merge
    _is_gaussian: ClassVar[bool] = False  # If so, it defines `_covariance_of`.
    _has_contrast_form: ClassVar[bool] = False  # whether `tight` reads `spec.classes`
    _exact_q_is_gaussian: ClassVar[bool] = True  # even where no φ is given
    _nested: ClassVar[tuple[str, ...]] = ()  # fields that hold tuples of priors

    def __init_subclass__(cls, listed: bool = True) -> None:
        dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)
        fields = dataclasses.fields(cls)
        cls._declared = {f.name: f.metadata["declaration"] for f in fields if f.metadata}
        cls.family = cls.__dict__.get("family", cls.__name__)
        carried = [*cls._carried, *(name for name, d in cls._declared.items() if d.is_matrix)]
        wrappers = dict.fromkeys(carried, records.Carried)
        records.register(cls, [*cls._declared, *cls._nested], **wrappers)
        # Only our own formulas are traced: a user's might depend on anything.
        cls._traceable = cls.__dict__.get("_traceable", False)
        if "log_prob" in cls.__dict__:
            cls.log_prob = _on_thetas_device(cls.log_prob)  # type: ignore[method-assign]
        if "sample" in cls.__dict__:
            cls.sample = without_autocast(cls.sample)  # type: ignore[method-assign]
        if listed:
            FAMILIES[cls.family] = cls

    def __post_init__(self) -> None:
        for name, declared in self._declared.items():
            value = getattr(self, name)
            if value is None and self.__dataclass_fields__[name].default is None:
                continue
            value = checked(value, name, declared.constraint)
            if declared.stacked and value.ndim == 0:
                raise ValueError(f"{name} must be a sequence; got a single number")
            if not declared.per_feature and value.ndim > declared.stacked and value.shape[-1] != 1:
                raise ValueError(
                    f"{name} is shared by all features, so its last axis must be 1; "
                    f"got shape {tuple(value.shape)}"
                )
            object.__setattr__(self, name, value)

    def kl(self, theta: Tensor, phi: Tensor) -> Tensor:
        """KL(N(θ, diag φ²) ‖ prior), or an upper bound on it, of shape (…).

        θ is (…, n), and φ and the hyperparameters broadcast against it, all in float64.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define kl(theta, phi)")

    def log_prob(self, theta: Tensor) -> Tensor:
        """The log density at θ of shape (…, n), of shape (…)."""
        raise NotImplementedError(f"{type(self).__name__} does not define log_prob(theta)")

    def sample(self, shape: Sequence[int], generator: torch.Generator | None = None) -> Tensor:
        """Draws of θ with the given full shape, such as (rows, n).

        They have the hyperparameters' dtype and device, which the generator must share.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define sample(shape)")

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """The same prior with `Tensor.to` applied to each hyperparameter."""
        without_copy = {key: value for key, value in kwargs.items() if key != "copy"}
        device = torch._C._nn._parse_to(*args, **without_copy)[0]
        # Apple's GPUs have no float64, so a tensor leaves one before it widens.
        return self._map(
            lambda name, value, _: (value.to(device) if value.is_mps else value).to(*args, **kwargs)
        )

    def __repr__(self) -> str:
        shown = [f.name for f in dataclasses.fields(self) if f.repr]
        values = {name: getattr(self, name) for name in shown}
        parts = [f"{name}={brief(v)}" for name, v in values.items() if v is not None]
        return f"{type(self).__name__}({', '.join(parts)})"

    @classmethod
    def _defaults(cls, given: dict[str, Any]) -> dict[str, Any] | None:
        """Starting values for the command line, or None if the family cannot be built there."""
        needed = [f.name for f in dataclasses.fields(cls) if f.default is dataclasses.MISSING]
        declared = [cls._declared.get(name) for name in needed]
        if any(d is None or d.is_matrix or d.stacked for d in declared):
            return None
        return {name: cls._declared[name].start for name in needed}

    @property
    def _is_traceable(self) -> bool:
        return self._traceable

    def _described(self) -> dict[str, Any]:
        """JSON for any fields that are not tensors, priors or plain values."""
        return {}

    def _hyperparameters(self) -> Iterator[tuple[str, Tensor, Declaration]]:
        """Each given hyperparameter. A component's are named as in `components.0.scale`."""
        for name, declared in self._declared.items():
            if getattr(self, name) is not None:
                yield name, getattr(self, name), declared
        for field in self._nested:
            for index, part in enumerate(getattr(self, field)):
                for name, value, declared in part._hyperparameters():
                    yield f"{field}.{index}.{name}", value, declared

    def _map(self, function: Callable[[str, Tensor, Declaration], Tensor], path: str = "") -> Self:
        """A copy with function(name, value, declaration) for each hyperparameter, unvalidated."""
        changes: dict[str, Any] = {
            name: function(path + name, getattr(self, name), declared)
            for name, declared in self._declared.items()
            if getattr(self, name) is not None
        }
        for field in self._nested:
            parts = enumerate(getattr(self, field))
            changes[field] = tuple(part._map(function, f"{path}{field}.{i}.") for i, part in parts)
        return records.changed(self, **changes)

    def _on_first_tasks(self, count: int) -> Self:
        """The prior for only the first tasks, as far as any labels that it has of them go."""
        nested = {
            field: tuple(part._on_first_tasks(count) for part in getattr(self, field))
            for field in self._nested
        }
        return records.changed(self, **nested)

    # The speed-ups below are optional. They see hyperparameters in float64, on θ's device and
    # with θ's number of axes, while θ keeps its own dtype.

    def _summarize(self, theta: Tensor, spec: BoundSpec) -> tuple[Tensor, ...] | None:
        """A few numbers a row that are enough for `_from_summary`, or None if θ is needed.

        They may depend on a location and on per-feature fields, and on nothing else. Under `tight`
        and with no location, they must be quadratic in θ.
        """
        return None

    def _from_summary(self, summary: tuple[Tensor, ...], spec: BoundSpec) -> Bound:
        raise NotImplementedError

    def _sums_over_sizes(self, spec: BoundSpec) -> bool:
        """Whether the bound is a sum over the weights of a smooth function of |θᵢ − locᵢ|."""
        return False

    def _bound(self, theta: Tensor, spec: BoundSpec) -> Bound | None:
        """The bound from θ itself, or None to have φ searched for through `kl`."""
        return None

    def _most_saved(self, theta: Tensor | None, factor: Tensor, spec: BoundSpec) -> Tensor:
        """A cheap limit on bound(θ) − bound(αθ), which spares `tight` an α that cannot win.

        θ is None if only its summary is at hand. Too low a limit costs tightness, never truth.
        """
        return torch.full_like(factor, torch.inf)

    def _covariance_of(self, spec: BoundSpec) -> Invertible | Diagonal:
        """The matrix Σ of a Gaussian or a Student-t, over all the weights of a row."""
        raise NotImplementedError

    @property
    def _degrees_of_freedom(self) -> Tensor | None:
        """ν, if this is a Student-t."""
        return None

    def _without_point_masses(self, theta: Tensor, variance: Tensor) -> Tensor:
        """The variances of the Q that `kl` pays for, given φ²."""
        return variance

    # With any of these, inference is exact where the likelihood allows.

    def _gaussian_levels(self, size: int) -> list[Covariance] | None:
        """If the prior is Gaussian, what each level of tasks adds to the weights' covariance."""
        return None

    def _mixture_parts(self) -> list[tuple[Tensor, "Prior"]]:
        """The log weight and the prior of each component of a mixture. Other priors have none."""
        return []

    def _variance_over_scale(self) -> float | None:
        """For heavy tails, each weight's variance over its scale², which may be infinite."""
        return None

    def _gaussian_scales(self) -> GaussianScales | None:
        """For independent weights, the Gaussians of which each one's prior is a mixture."""
        return None

    def _posterior(self, estimate: Tensor, precision: Tensor) -> Tilt | None:
        """The posterior of each independent weight, given a Gaussian estimate of it.

        That is P(w) exp(−precision · u²/2), normalised, where u = w − estimate.
        """
        return None


def _on_thetas_device(log_prob: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(log_prob)
    def moved(prior: Prior, theta: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if isinstance(theta, Tensor) and theta.is_mps:
            return moved(prior, theta.cpu(), *args, **kwargs).to(theta.dtype).to(theta.device)
        device = theta.device if isinstance(theta, Tensor) else None
        if device and any(value.device != device for _, value, _ in prior._hyperparameters()):
            prior = prior.to(device)
        return log_prob(prior, theta, *args, **kwargs)

    return moved


def brief(value: Any) -> str:
    """A hyperparameter in a few characters."""
    if not isinstance(value, Tensor):
        text = repr(value)
        return text if len(text) <= 200 else text[:200] + "…"
    if value.is_meta or value.numel() > 8 or torch._C._are_functorch_transforms_active():
        return f"<{' × '.join(map(str, value.shape)) or 1} values>"
    return f"[{', '.join(map(brief, value))}]" if value.ndim else f"{value.item():.6g}"


def shared_part(scale: Tensor) -> Tensor:
    """The scale if the features share it, and otherwise 1.

    A shared scale stays outside a sum over features, so that the sum need not be made again.
    """
    return scale if scale.shape[-1] == 1 else torch.full_like(scale.amax(-1, keepdim=True), 1.0)


def summed_powers(theta: Tensor, loc: Tensor | None, scale: Tensor, power: int) -> Tensor:
    """Σᵢ |θᵢ − locᵢ|^power, in units of the scale unless that is shared, as (…, 1)."""
    offset, shared = centered(theta, loc), scale.shape[-1] == 1
    # Even a shared scale is worth measuring in, where it keeps float32 squares within range.
    rescaled = shared and power > 1 and is_narrow(offset)
    unit = scale.detach() if shared else scale
    offset = offset / unit if rescaled or not shared else offset
    total = sum_up(offset.square() if power == 2 else offset.abs(), 1)
    return total * unit**power if rescaled else total


def center_and_spread(prior: Prior, like: Tensor) -> tuple[Tensor, Tensor]:
    """Where each weight's prior is centred, and roughly how wide it is, shaped as `like`."""
    center, spread = torch.zeros_like(like), torch.zeros_like(like)
    for _, value, declared in prior._hyperparameters():
        if declared.units == "loc":
            center = value.expand(like.shape)
        elif declared.units == "scale":
            value = value.norm(dim=-1) if declared.is_matrix else value
            spread = torch.maximum(spread, value.amax(0) if declared.stacked else value)
    return center, torch.where(spread > 0, spread, 1.0)


def normal_like(like: Tensor, shape: Sequence[int], generator: torch.Generator | None) -> Tensor:
    """Standard normal draws with the dtype and the device of `like`."""
    return like.new_empty(tuple(shape)).normal_(generator=generator)


def one_draw_shape(prior: Prior, shape: Sequence[int]) -> tuple[int, ...]:
    """The shape of a choice that a whole θ shares, which is (K, n) if the prior shows that."""
    spans_classes = len(shape) > 2 and any(
        value.shape[-2] != shape[-1]
        if declared.is_matrix
        else declared.weights_shape(value)[-2:-1].numel() > 1
        for _, value, declared in prior._hyperparameters()
    )
    axes = 2 if spans_classes else prior._event_axes
    return *shape[:-axes], *(1,) * axes


def shifted(draws: Tensor, loc: Tensor | None) -> Tensor:
    return draws if loc is None else draws + loc
