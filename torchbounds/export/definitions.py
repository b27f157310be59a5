"""Functions and classes that exported code defines, where its library has none."""

TREE_FACTOR = '''\
def tree_factor(scales, nodes):
    """Each task adds one Gaussian step a level, which it shares with all tasks in its node.

    QR gives the covariance's Cholesky factor, even where a level's scale is tiny.
    """
    members = [level == {0}.arange(level.max() + 1)[:, None] for level in nodes]
    steps = [scale[..., None, None] * member for scale, member in zip(scales, members)]
    upper = {0}.linalg.qr({0}.concatenate(steps, -2))[1]
    return (upper * {0}.sign(upper.diagonal(0, -2, -1))[..., None]).swapaxes(-2, -1)'''

TORCH_STUDENT_T = '''\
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

TORCH_SPIKE_AND_SLAB = '''\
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

TORCH_MIXTURE = '''\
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

TORCH_TRANSPOSE = '''\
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

PYRO_MIXTURE = '''\
class RealMixture(dist.MixtureSameFamily):
    """With its components' support, since Pyro's samplers cannot transform a mixture's."""

    @property
    def support(self):
        return self.component_distribution.support'''

NUMPYRO_TRANSPOSE = '''\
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

STAN_SCALE_MIXTURE = """\
real scale_mixture_lpdf(vector theta, matrix weights, matrix scales) {
  matrix[rows(scales), cols(scales)] z = rep_matrix(theta, cols(scales)) ./ scales;
  matrix[rows(scales), cols(scales)] terms = log(weights ./ scales) - square(z) / 2;
  real total = -rows(theta) * log(2 * pi()) / 2;
  for (i in 1:rows(theta)) total += log_sum_exp(terms[i]);
  return total;
}"""

STAN_TREE = """\
// Each task adds one Gaussian step a level, which it shares with all tasks in its node.
// QR gives each feature's Cholesky factor, even where a level's scale is tiny.
array[] matrix tree_factors(matrix scales, array[,] int nodes) {
  int K = size(nodes[1]);
  array[cols(scales)] matrix[K, K] factors;
  for (i in 1:cols(scales)) {
    matrix[rows(scales) * K, K] steps = rep_matrix(0, rows(scales) * K, K);
    for (level in 1:rows(scales)) for (k in 1:K)
      steps[(level - 1) * K + nodes[level, k] + 1, k] = scales[level, i];
    factors[i] = qr_thin_R(steps)';
  }
  return factors;
}
real tree_lpdf(matrix theta, matrix loc, array[] matrix factors) {
  real total = 0;
  for (i in 1:cols(theta))
    total += multi_normal_cholesky_lpdf(col(theta, i) | col(loc, i), factors[i]);
  return total;
}"""
