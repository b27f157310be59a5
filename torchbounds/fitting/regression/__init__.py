"""Priors for regression tasks: mixed models, fitted by their marginal likelihood."""
