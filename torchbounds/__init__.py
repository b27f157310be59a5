"""Pick priors for Bayesian learners by gradient descent on guaranteed bounds."""

import importlib
from typing import Any

__version__ = "0.1.0"

# Names load on first use, so that `torchbounds --help` does not wait for torch.
_HOMES = {
    "bound": ["Bound"],
    "data.tasks": ["Tasks"],
    "design": ["Design"],
    "engine.evaluate": ["Evaluation", "evaluate"],
    "engine.sampler": ["Sampler"],
    "fitting.certify": ["certify"],
    "fitting.compare": ["compare"],
    "fitting.fit": ["fit"],
    "fitting.fitted": ["Fitted"],
    "inference.learner": ["Learner"],
    "likelihoods": ["Linear", "Logistic", "Poisson", "Smooth", "Softmax"],
    "priors": [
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
    ],
    "bounds.regret": ["kl_divergence", "regret_bound"],
    "bounds.risk": ["kl_inverse", "risk_bound"],
    "runs.stored": ["load_prior"],
    "tuning.tunable": ["Tunable"],
    "tuning.tune": ["Tuned", "tune"],
}
_MODULES = ["nn", "paper", "testing"]
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}
__all__ = sorted([*_HOME_OF, *_MODULES])


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOME_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOME_OF[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
