"""NumPyro."""

from torchbounds.export.noncentered import NonCentered, is_thin
from torchbounds.export.parts import LARGEST_DENSE, Part, as_dense, per_weight, with_density
from torchbounds.export.pyro_model import PyroLike
from torchbounds.export.regression import Noise, Regression
from torchbounds.export.source import Source, numpy_array, task_factor

_TRANSPOSE = '''\
class Transpose(dist.transforms.ParameterFreeTransform):
    """From (features, tasks) to (tasks, features)."""

    domain = codomain = dist.constraints.real_matrix

    def __call__(self, x):
        return jnp.swapaxes(x, -2, -1)

    def forward_shape(self, shape):
        return (*shape[:-2], shape[-1], shape[-2])

    def log_abs_det_jacobian(self, x, y, intermediates=None):
        return jnp.zeros(x.shape[:-2])

    _inverse, inverse_shape = __call__, forward_shape'''


class _NumPyro(PyroLike):
    module, math, array = "numpyro", "jnp", "jnp.asarray({})"
    imports = "import jax.numpy as jnp\nimport numpyro\nimport numpyro.distributions as dist"
    zeros = "jnp.zeros({})"
    summed = "jnp.zeros({count}).at[{groups}].add({values})"


def for_numpyro(part: Part, form: NonCentered | None, noise: Noise | None) -> str:
    source, law = _source(), None
    if part.has_density or not form:
        law = _distribution(with_density(part), source)
    return _NumPyro.functions(source, law, form, noise)


def numpyro_model(regression: Regression) -> str:
    return _NumPyro.whole(_source(), regression)


def _source() -> Source:
    source = Source(numpy_array("jnp"))
    source.lines.append("# JAX rounds to float32 unless numpyro.enable_x64() was called first.")
    return source


def _distribution(part: Part, source: Source) -> str:
    def value(name: str) -> str:
        return source.constant(name, part.values[name])

    def full(name: str) -> str:
        return value(name) if part.values[name].ndim else f"jnp.full({part.shape}, {value(name)})"

    match part.family:
        case "gaussian" | "laplace":
            kind = "Normal" if part.family == "gaussian" else "Laplace"
            return f"dist.{kind}({full('loc')}, {value('scale')}).to_event(1)"
        case "student-t":
            source.lines.append("# One multivariate t. It takes a Cholesky factor: scale * I.")
            factor = f"jnp.diag({full('scale')})"
            return f"dist.MultivariateStudentT({value('df')}, {full('loc')}, {factor})"
        case "multivariate-gaussian":
            return f"dist.MultivariateNormal({full('loc')}, scale_tril={value('scale_tril')})"
        case "low-rank-gaussian" if is_thin(part) and part.size <= LARGEST_DENSE:
            # The library's own form divides by the scale.
            return _distribution(as_dense(part), source)
        case "low-rank-gaussian":
            arguments = f"{full('loc')}, {value('factor')}, {full('scale')} ** 2"
            return f"dist.LowRankMultivariateNormal({arguments})"
        case "scale-mixture":
            weights, scales = (
                f"jnp.ones(({part.size}, 1)) * {source.constant(name, per_weight(part, name))}"
                for name in ("weights", "scales")
            )
            choice = source.derived("choice", f"dist.Categorical({weights})")
            return f"dist.MixtureSameFamily({choice}, dist.Normal(0.0, {scales})).to_event(1)"
        case "hierarchical":
            source.define(_TRANSPOSE)
            factor = task_factor(source, part.values, "jnp")
            law = f"dist.MultivariateNormal({full('loc')}.T, scale_tril={factor}).to_event(1)"
            return f"dist.TransformedDistribution({source.derived('by_feature', law)}, Transpose())"
        case "mixture":
            names = [source.derived("part", _distribution(x, source)) for x in part.components]
            support = "real_vector" if len(part.shape) == 1 else "real_matrix"
            return (
                f"dist.MixtureGeneral(\n    dist.Categorical({value('weights')}), "
                f"[{', '.join(names)}], support=dist.constraints.{support}\n)"
            )
    raise part.unknown()
