"""How each target spells each distribution. A new family needs only its entries here.

`Law` explains the templates, and `Dialect` the columns of the table.
"""

import dataclasses
import functools

import numpy as np

from torchbounds.export import definitions
from torchbounds.export.source import Dialect, Law, nested, wrapped


def _numpy_array(name: str, value: np.ndarray, module: str = "np", number: str = "{}") -> str:
    if value.ndim:
        return wrapped(f"{name} = {module}.array({nested(value)})")
    return f"{name} = {number.format(nested(value))}"


def _tensor(name: str, value: np.ndarray) -> str:
    dtype = ", dtype=torch.float64" if value.dtype.kind == "f" else ""
    return wrapped(f"{name} = torch.tensor({nested(value)}{dtype})")


def stan_type(shape: tuple[int, ...]) -> str:
    return f"{('vector', 'matrix')[len(shape) - 1]}{list(shape)}" if shape else "real"


def _stan_array(name: str, value: np.ndarray) -> str:
    if value.dtype.kind == "i":
        return wrapped(f"array{list(value.shape)} int {name} = {nested(value, '{', '}')};", "  ")
    to_column = "'" if value.ndim == 1 else ""
    return wrapped(f"{stan_type(value.shape)} {name} = {nested(value)}{to_column};", "  ")


_TREE_STEP = {"scale_tril": "{name} = tree_factor({scales}, {nodes})"}
_BY_FEATURE = "dist.MultivariateNormal({full_loc}.T, scale_tril={scale_tril})"
_FULL_GAUSSIAN = Law("dist.MultivariateNormal({full_loc}, scale_tril={scale_tril})")
_LOW_RANK = Law("dist.LowRankMultivariateNormal({full_loc}, {factor}, {full_scale} ** 2)")
_ONE_T = "One multivariate t. It takes a Cholesky factor: scale * I."


def _torch_priors(base: str, mixture: str, *mixture_class: str) -> dict[str, Law]:
    """For torch and Pyro, which differ in their `base` class and their class of `mixture`."""
    return {
        "gaussian": Law("dist.Independent(dist.Normal({full_loc}, {scale}), 1)"),
        "laplace": Law("dist.Independent(dist.Laplace({full_loc}, {scale}), 1)"),
        "student-t": Law(
            "MultivariateStudentT({df}, {full_loc}, {scale})",
            definitions=(definitions.TORCH_STUDENT_T.format(base=base),),
        ),
        "multivariate-gaussian": _FULL_GAUSSIAN,
        "low-rank-gaussian": _LOW_RANK,
        "spike-and-slab": Law(
            "SpikeAndSlab({spike}, {full_scale})",
            definitions=(definitions.TORCH_SPIKE_AND_SLAB.format(base=base),),
        ),
        "scale-mixture": Law(
            "dist.Independent({each}, 1)",
            {"each": "{name} = " + mixture + "({choice}, dist.Normal(0, {full_scales}))"}
            | {"choice": "{name} = dist.Categorical({full_weights})"},
            mixture_class,
        ),
        "hierarchical": Law(
            "dist.TransformedDistribution({by_feature}, [Transpose()])",
            {"by_feature": "{name} = dist.Independent(" + _BY_FEATURE + ", 1)", **_TREE_STEP},
            (definitions.TORCH_TRANSPOSE, definitions.TREE_FACTOR.format("torch")),
        ),
        "mixture of gaussians": Law(
            mixture + "(dist.Categorical({weights}), {components})",
            {"components": "{name} = dist.MultivariateNormal({locs}, scale_tril={scale_trils})"},
            mixture_class,
        ),
        "mixture": Law(
            "Mixture({weights}, [{components}])",
            definitions=(definitions.TORCH_MIXTURE.format(base=base),),
        ),
        "wrapped": Law(
            "dist.Independent(dist.TransformedDistribution({unit}, [{shift}]), 1)",
            {"unit": "{name} = {wrapped}.expand([{size}])"}
            | {"shift": "{name} = torch.distributions.AffineTransform({loc}, {scale})"},
        ),
    }


def _pyro_units(math: str, zeros: str, mixture: str, *mixture_class: str) -> dict[str, Law]:
    """For Pyro and NumPyro."""
    student_t = "dist.MultivariateStudentT({df}, {zeros}, " + math + "diag({zeros} + 1))"
    scales = "(dist.Categorical({full_unit_weights}), dist.Normal(0.0, {full_unit_scales}))"
    return {
        "gaussian": Law("dist.Normal({zero}, 1)"),
        "laplace": Law("dist.Laplace({zero}, 1)"),
        "student-t": Law(
            "{unit_law}",
            {"unit_law": "{name} = " + student_t, "zeros": "{name} = " + zeros},
            is_joint=True,
        ),
        "scale-mixture": Law(
            "{unit_law}", {"unit_law": "{name} = " + mixture + scales}, mixture_class
        ),
        "half-cauchy": Law("dist.HalfCauchy({zero} + 1)"),
        "bernoulli": Law("dist.Bernoulli(1 - {spike})"),
        "uniform": Law("dist.Uniform({zero}, 1)"),
    }


_PYRO_LIKELIHOODS = {
    "linear": "dist.Normal({eta}, {noise})",
    "logistic": "dist.Bernoulli(logits={eta})",
    "binomial": "dist.Binomial(total_count=trials, logits={eta})",
    "poisson": "dist.Poisson({math}exp({eta}))",
    "softmax": "dist.Categorical(logits={eta})",
}

SKLEARN = Dialect(_numpy_array)

TORCH = Dialect(
    _tensor,
    priors=_torch_priors("dist.Distribution", "dist.MixtureSameFamily"),
    refusals={
        "horseshoe": "its density needs the exponential integral, which torch lacks; pyro, "
        "numpyro, pymc, stan and brms write it exactly, with a latent scale for each weight"
    },
    full="{value}.expand({sizes})",
    full_rows="{value}.expand({size}, -1)",
    math="torch.",
    imports="import torch\nfrom torch import distributions as dist",
)

_REAL_MIXTURE = "RealMixture", definitions.PYRO_MIXTURE
PYRO = dataclasses.replace(
    TORCH,
    priors=_torch_priors("dist.TorchDistribution", *_REAL_MIXTURE)
    | {
        "student-t": Law(
            "dist.MultivariateStudentT({df}, {full_loc}, {full_scale}.diag())", remark=_ONE_T
        )
    },
    units=_pyro_units("torch.", "torch.zeros({size}, dtype=torch.float64)", *_REAL_MIXTURE),
    likelihoods=_PYRO_LIKELIHOODS,
    refusals={},
    sum_by_group="{values}.new_zeros({count}).index_add(0, {groups}, {values})",
    imports="import pyro\nimport pyro.distributions as dist\nimport torch",
    module="pyro",
    from_numpy="torch.tensor({})",
)

NUMPYRO = Dialect(
    functools.partial(_numpy_array, module="jnp"),
    priors={
        "gaussian": Law("dist.Normal({full_loc}, {scale}).to_event(1)"),
        "laplace": Law("dist.Laplace({full_loc}, {scale}).to_event(1)"),
        "student-t": Law(
            "dist.MultivariateStudentT({df}, {full_loc}, jnp.diag({full_scale}))", remark=_ONE_T
        ),
        "multivariate-gaussian": _FULL_GAUSSIAN,
        "low-rank-gaussian": _LOW_RANK,
        "scale-mixture": Law(
            "dist.MixtureSameFamily({choice}, dist.Normal(0.0, {full_scales})).to_event(1)",
            {"choice": "{name} = dist.Categorical({full_weights})"},
        ),
        "hierarchical": Law(
            "dist.TransformedDistribution({by_feature}, Transpose())",
            {"by_feature": "{name} = " + _BY_FEATURE + ".to_event(1)", **_TREE_STEP},
            (definitions.NUMPYRO_TRANSPOSE, definitions.TREE_FACTOR.format("jnp")),
        ),
        "mixture": Law(
            "dist.MixtureGeneral(\n    dist.Categorical({weights}), [{components}], "
            "support=dist.constraints.real_{kind}\n)"
        ),
    },
    units=_pyro_units("jnp.", "jnp.zeros({size})", "dist.MixtureSameFamily"),
    likelihoods=_PYRO_LIKELIHOODS,
    full="jnp.full({shape}, {value})",
    full_rows="jnp.ones(({size}, 1)) * {value}",
    math="jnp.",
    sum_by_group="jnp.zeros({count}).at[{groups}].add({values})",
    imports="import jax.numpy as jnp\nimport numpyro\nimport numpyro.distributions as dist\n\n"
    "# JAX rounds to float32 unless numpyro.enable_x64() was called first.",
    module="numpyro",
    from_numpy="jnp.asarray({})",
)

_NUMPY_TREE = (definitions.TREE_FACTOR.format("np"),)
PYMC = Dialect(
    # PyTensor would narrow a plain float such as 3.5 to float32, and compute in that.
    functools.partial(_numpy_array, number="np.float64({})"),
    priors={
        "gaussian": Law("Normal(mu={loc}, sigma={scale}, shape={size})"),
        "laplace": Law("Laplace(mu={loc}, b={scale}, shape={size})"),
        "student-t": Law(
            "MvStudentT(nu={df}, mu={full_loc}, scale=np.diag({full_scale} ** 2))",
            remark="One multivariate t. Its scale matrix is scale**2 * I.",
        ),
        "multivariate-gaussian": Law("MvNormal(mu={full_loc}, chol={scale_tril})"),
        "scale-mixture": Law("NormalMixture(w={weights}, mu=0, sigma={scales}, shape={size})"),
        "hierarchical": Law(
            "MatrixNormal(mu={full_loc}, rowchol={scale_tril}, colcov=np.eye({features}))",
            _TREE_STEP,
            _NUMPY_TREE,
        ),
        "hierarchical per feature": Law(
            "MvNormal(mu={full_loc}.T, chol={scale_tril})",
            _TREE_STEP,
            _NUMPY_TREE,
            is_transposed=True,
        ),
        # No other mixture is here, since pm.Mixture would let each weight choose its component.
        "mixture of gaussians": Law(
            "Mixture(w={weights}, comp_dists={components})",
            {
                "components": "{name} = "
                "[pm.MvNormal.dist(mu, chol=chol) for mu, chol in zip({locs}, {scale_trils})]"
            },
        ),
    },
    units={
        "gaussian": Law("Normal()"),
        "laplace": Law("Laplace(mu=0, b=1)"),
        "student-t": Law(
            "MvStudentT(nu={df}, mu=np.zeros({size}), scale=np.eye({size}))", is_joint=True
        ),
        "scale-mixture": Law("NormalMixture(w={unit_weights}, mu=0, sigma={unit_scales})"),
        "half-cauchy": Law("HalfCauchy(beta=1)"),
        "bernoulli": Law("Bernoulli(p=1 - {spike})"),
    },
    likelihoods={
        "linear": "Normal(mu={eta}, sigma={noise})",
        "logistic": "Bernoulli(logit_p={eta})",
        "binomial": "Binomial(n=trials, logit_p={eta})",
        "poisson": "Poisson(mu=pm.math.exp({eta}))",
        "softmax": "Categorical(logit_p={eta})",
    },
    full="np.full({shape}, {value})",
    log_density="pm.logp(pm.{name}.dist({arguments}), {value})",
    log_mixture="pm.math.logsumexp(np.log({weights}) + pm.math.stack([\n  {terms}\n]))",
    math="pm.math.",
    sum_by_group="pm.math.zeros({count})[{groups}].inc({values})",
    imports="import numpy as np\nimport pymc as pm",
)

_STAN_SCALE_MIXTURE = Law(
    "scale_mixture({full_weights}, {full_scales})", definitions=(definitions.STAN_SCALE_MIXTURE,)
)
_STAN_FACTORS = "array[{features}] matrix[{tasks}, {tasks}] {name} = tree_factors"
STAN = Dialect(
    _stan_array,
    priors={
        "gaussian": Law("normal({loc}, {scale})"),
        "laplace": Law("double_exponential({loc}, {scale})"),
        "student-t": Law("multi_student_t({df}, {full_loc}, diag_matrix(square({full_scale})))"),
        "multivariate-gaussian": Law("multi_normal_cholesky({full_loc}, {scale_tril})"),
        "scale-mixture": _STAN_SCALE_MIXTURE,
        "hierarchical": Law(
            "tree({full_loc}, {factors})",
            {"factors": _STAN_FACTORS + "(rep_matrix({scales}, {features}), {nodes});"},
            (definitions.STAN_TREE,),
        ),
        "hierarchical per feature": Law(
            "tree({full_loc}, {factors})",
            {"factors": _STAN_FACTORS + "({scales}, {nodes});"},
            (definitions.STAN_TREE,),
        ),
    },
    units={
        "gaussian": Law("std_normal()"),
        "laplace": Law("double_exponential(0, 1)"),
        "student-t": Law("multi_student_t({df}, zeros_vector({size}), identity_matrix({size}))"),
        "scale-mixture": _STAN_SCALE_MIXTURE,
        "half-cauchy": Law("cauchy(0, 1)", is_positive=True),
    },
    likelihoods={
        "linear": "normal_lpdf(y[i] | {eta}, {noise})",
        "logistic": "bernoulli_logit_lpmf(y[i] | {eta})",
        "binomial": "binomial_logit_lpmf(y[i] | trials[i], {eta})",
        "poisson": "poisson_log_lpmf(y[i] | {eta})",
        "softmax": "categorical_logit_lpmf(y[i] | ({eta})')",
    },
    refusals=dict.fromkeys(
        ["spike-and-slab", "bernoulli"],
        "Stan has no point mass. Tune --prior scale-mixture or horseshoe, which are sparse and "
        "have bounds of their own, or export to pymc, pyro, numpyro or torch",
    ),
    full="rep_{kind}({value}, {sizes})",
    full_rows="rep_matrix({value}', {size})",
    log_density="{name}_lpdf({value} | {arguments})",
    log_mixture="log_sum_exp(log({weights}) + [\n  {terms}\n]')",
    sums_log_densities=True,
    times=" .* ",
    matrix_times="{matrix} * {vector}",
    total="sum({})",
    squared_norm="dot_self({})",
    hypot="hypot({}, {})",
)
