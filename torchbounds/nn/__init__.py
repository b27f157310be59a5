"""Networks: priors from past fine-tunes, Gaussian posteriors, and certificates of their risk."""

from torchbounds.nn.adapted import Adapted
from torchbounds.nn.certificate import certify_risk
from torchbounds.nn.finetunes.job import tune
from torchbounds.nn.stochastic import Stochastic
from torchbounds.priors.network import NetworkPrior

__all__ = ["Adapted", "NetworkPrior", "Stochastic", "certify_risk", "tune"]
