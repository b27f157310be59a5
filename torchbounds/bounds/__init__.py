"""Planning and computing the public bounds: regret, KL and risk."""
