"""Priors from past tasks' rows: `fit`, `compare`, `certify` and `Fitted`."""
