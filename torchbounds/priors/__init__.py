"""Prior families, one to a file. Importing a family here makes it known by name."""

from torchbounds.priors.base import Prior
from torchbounds.priors.fields import hyperparameter
from torchbounds.priors.gaussian import Gaussian
from torchbounds.priors.hierarchical import HierarchicalGaussian
from torchbounds.priors.horseshoe import Horseshoe
from torchbounds.priors.laplace import Laplace
from torchbounds.priors.low_rank_gaussian import LowRankGaussian
from torchbounds.priors.mixture import Mixture
from torchbounds.priors.multivariate_gaussian import MultivariateGaussian
from torchbounds.priors.scale_mixture import ScaleMixture
from torchbounds.priors.spike_and_slab import SpikeAndSlab
from torchbounds.priors.student_t import StudentT
from torchbounds.priors.wrapped import Wrapped

__all__ = [
    "Gaussian",
    "HierarchicalGaussian",
    "Horseshoe",
    "Laplace",
    "LowRankGaussian",
    "Mixture",
    "MultivariateGaussian",
    "Prior",
    "ScaleMixture",
    "SpikeAndSlab",
    "StudentT",
    "Wrapped",
    "hyperparameter",
]
