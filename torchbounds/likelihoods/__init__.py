"""Likelihoods, one to a file. Importing one here makes it known by name."""

from torchbounds.likelihoods.base import LIKELIHOODS, Likelihood
from torchbounds.likelihoods.linear import Linear
from torchbounds.likelihoods.logistic import Logistic
from torchbounds.likelihoods.poisson import Poisson
from torchbounds.likelihoods.smooth import Smooth
from torchbounds.likelihoods.softmax import Softmax

__all__ = ["LIKELIHOODS", "Likelihood", "Linear", "Logistic", "Poisson", "Smooth", "Softmax"]
