"""Networks with a Gaussian posterior over their weights, and certificates of their risk."""

from torchbounds.nn.certificate import certify_risk
from torchbounds.nn.stochastic import Stochastic

__all__ = ["Stochastic", "certify_risk"]
