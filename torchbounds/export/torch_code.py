"""torch.distributions, and Pyro, which extends it."""

from typing import Any

import numpy as np

from torchbounds.export.noncentered import NonCentered, is_thin
from torchbounds.export.parts import (
    LARGEST_DENSE,
    CannotExpress,
    Part,
    as_dense,
    gaussian_components,
    per_weight,
    with_density,
)
from torchbounds.export.pyro_model import PyroLike
from torchbounds.export.regression import Noise, Regression
from torchbounds.export.source import Source, nested, task_factor, wrapped

_STUDENT_T = '''\
class MultivariateStudentT({base}):
    """All weights share one random scale. Independent StudentT's would be another prior."""

    arg_constraints = {{}}
    support = dist.constraints.real_vector
    has_rsample = True

    def __init__(self, df, loc, scale):
        self.df, self.loc, self.scale = df, loc, scale.expand_as(loc)
        super().__init__(event_shape=loc.shape)

    def rsample(self, sample_shape=()):
        stretch = (self.df / dist.Chi2(self.df).rsample(sample_shape)).sqrt()
        return self.loc + stretch[..., None] * dist.Normal(0, self.scale).rsample(sample_shape)

    def log_prob(self, value):
        df, n = self.df, len(self.loc)
        distance = ((value - self.loc) / self.scale).square().sum(-1)
        constant = ((df + n) / 2).lgamma() - (df / 2).lgamma() - n / 2 * (df * torch.pi).log()
        return constant - self.scale.log().sum() - (df + n) / 2 * (distance / df).log1p()'''

_SPIKE_AND_SLAB = '''\
class SpikeAndSlab({base}):
    """At a weight of exactly 0, log_prob counts the spike's mass in place of a density."""

    arg_constraints = {{}}
    support = dist.constraints.real_vector

    def __init__(self, spike, scale):
        self.spike, self.slab = spike, dist.Normal(0, scale)
        super().__init__(event_shape=scale.shape)

    def sample(self, sample_shape=()):
        draws = self.slab.sample(sample_shape)
        return draws * (torch.rand_like(draws) >= self.spike)

    def log_prob(self, value):
        slab = self.slab.log_prob(value) + (-self.spike).log1p()
        return torch.where(value == 0, self.spike.log(), slab).sum(-1)'''

_MIXTURE = '''\
class Mixture({base}):
    """All the weights come from one component."""

    arg_constraints = {{}}

    def __init__(self, weights, components):
        self.choice, self.components = dist.Categorical(weights), components
        super().__init__(event_shape=components[0].event_shape)

    @property
    def support(self):
        return dist.constraints.independent(dist.constraints.real, len(self.event_shape))

    def sample(self, sample_shape=()):
        chosen = self.choice.sample(sample_shape)
        chosen = chosen.view(1, *sample_shape, *[1] * len(self.event_shape))
        draws = torch.stack([part.sample(sample_shape) for part in self.components])
        return draws.take_along_dim(chosen, 0)[0]

    def log_prob(self, value):
        parts = torch.stack([part.log_prob(value) for part in self.components], -1)
        return (parts + self.choice.logits).logsumexp(-1)'''

_TRANSPOSE = '''\
class Transpose(torch.distributions.Transform):
    """From (features, tasks) to (tasks, features)."""

    domain = codomain = dist.constraints.independent(dist.constraints.real, 2)
    bijective = True

    def _call(self, x):
        return x.mT

    def forward_shape(self, shape):
        return (*shape[:-2], shape[-1], shape[-2])

    def log_abs_det_jacobian(self, x, y):
        return x.new_zeros(x.shape[:-2])

    _inverse, inverse_shape = _call, forward_shape'''

_REAL_MIXTURE = '''\
class RealMixture(dist.MixtureSameFamily):
    """With its components' support, since Pyro's samplers cannot transform a mixture's."""

    @property
    def support(self):
        return self.component_distribution.support'''


def for_torch(part: Part, noise: Noise | None) -> str:
    if "horseshoe" in [x.family for x in (part, *part.components)]:
        raise CannotExpress(
            "its density needs the exponential integral, which torch lacks; pyro, numpyro, pymc, "
            "stan and brms write it exactly, with a latent scale for each weight"
        )
    source = Source(_tensor)
    lines = [f"prior = {_distribution(with_density(part), source, pyro=False)}"]
    if noise and noise.spread:
        median = source.constant("median_noise", np.array(noise.median))
        spread = source.constant("noise_spread", np.array(noise.spread))
        lines.append(f"noise_prior = dist.LogNormal({median}.log(), {spread})")
    elif noise:
        source.constant("noise", np.array(noise.median))
    return source.python("import torch\nfrom torch import distributions as dist", "\n".join(lines))


class _Pyro(PyroLike):
    module, math, array = "pyro", "torch", "torch.tensor({})"
    imports = "import pyro\nimport pyro.distributions as dist\nimport torch"
    summed = "{values}.new_zeros({count}).index_add(0, {groups}, {values})"
    zeros = "torch.zeros({}, dtype=torch.float64)"
    mixture = "RealMixture"

    def unit_law(self, unit: Part) -> str:
        if unit.family == "scale-mixture":
            self.source.define(_REAL_MIXTURE)
        return super().unit_law(unit)


def for_pyro(part: Part, form: NonCentered | None, noise: Noise | None) -> str:
    source, law = Source(_tensor), None
    if part.has_density or not form:
        law = _distribution(with_density(part), source, pyro=True)
    return _Pyro.functions(source, law, form, noise)


def pyro_model(regression: Regression) -> str:
    return _Pyro.whole(Source(_tensor), regression)


def _tensor(name: str, value: np.ndarray) -> str:
    dtype = ", dtype=torch.float64" * (value.dtype.kind == "f")
    return wrapped(f"{name} = torch.tensor({nested(value)}{dtype})")


def _distribution(part: Part, source: Source, pyro: bool) -> str:
    def value(name: str) -> str:
        return source.constant(name, part.values[name])

    def full(name: str) -> str:
        return value(name) + f".expand({str(part.shape).strip('(,)')})" * (
            not part.values[name].ndim
        )

    def define(text: str) -> None:
        source.define(text.format(base="dist.TorchDistribution" if pyro else "dist.Distribution"))

    def same_family(weights: str, components: str) -> str:
        if pyro:
            define(_REAL_MIXTURE)
        kind = "RealMixture" if pyro else "dist.MixtureSameFamily"
        return f"{kind}(dist.Categorical({weights}), {components})"

    match part.family:
        case "gaussian" | "laplace":
            kind = "Normal" if part.family == "gaussian" else "Laplace"
            return f"dist.Independent(dist.{kind}({full('loc')}, {value('scale')}), 1)"
        case "student-t" if pyro:
            source.lines.append("# One multivariate t. It takes a Cholesky factor: scale * I.")
            return (
                f"dist.MultivariateStudentT({value('df')}, {full('loc')}, {full('scale')}.diag())"
            )
        case "student-t":
            define(_STUDENT_T)
            return f"MultivariateStudentT({value('df')}, {full('loc')}, {value('scale')})"
        case "multivariate-gaussian":
            return f"dist.MultivariateNormal({full('loc')}, scale_tril={value('scale_tril')})"
        case "low-rank-gaussian" if is_thin(part) and part.size <= LARGEST_DENSE:
            # The library's own form divides by the scale.
            return _distribution(as_dense(part), source, pyro)
        case "low-rank-gaussian":
            arguments = f"{full('loc')}, {value('factor')}, {full('scale')} ** 2"
            return f"dist.LowRankMultivariateNormal({arguments})"
        case "spike-and-slab":
            define(_SPIKE_AND_SLAB)
            return f"SpikeAndSlab({value('spike')}, {full('scale')})"
        case "scale-mixture":
            weights, scales = (
                f"{source.constant(name, per_weight(part, name))}.expand({part.size}, -1)"
                for name in ("weights", "scales")
            )
            each = source.derived("each", same_family(weights, f"dist.Normal(0, {scales})"))
            return f"dist.Independent({each}, 1)"
        case "hierarchical":
            define(_TRANSPOSE)
            factor = task_factor(source, part.values, "torch")
            law = f"dist.MultivariateNormal({full('loc')}.T, scale_tril={factor})"
            by_feature = source.derived("by_feature", f"dist.Independent({law}, 1)")
            return f"dist.TransformedDistribution({by_feature}, [Transpose()])"
        case "mixture" if stacked := gaussian_components(part):
            locs, factors = map(source.constant, ("locs", "scale_trils"), stacked)
            law = f"dist.MultivariateNormal({locs}, scale_tril={factors})"
            return same_family(value("weights"), source.derived("components", law))
        case "mixture":
            define(_MIXTURE)
            names = [
                source.derived("part", _distribution(x, source, pyro)) for x in part.components
            ]
            return f"Mixture({value('weights')}, [{', '.join(names)}])"
        case "wrapped" if part.distribution:
            unit = source.derived(
                "unit", f"{_rebuilt(part.distribution, source)}.expand([{part.size}])"
            )
            shift = f"torch.distributions.AffineTransform({value('loc')}, {value('scale')})"
            each = source.derived("each", f"dist.TransformedDistribution({unit}, [{shift}])")
            return f"dist.Independent({each}, 1)"
    raise part.unknown()


def _rebuilt(description: dict[str, Any], source: Source) -> str:
    def argument(name: str, value: Any) -> str:
        if isinstance(value, dict):
            return _rebuilt(value, source)
        return source.constant(f"unit_{name}", np.array(value))

    arguments = [f"{name}={argument(name, x)}" for name, x in description.items() if name != "name"]
    return f"dist.{description['name']}({', '.join(arguments)})"
