"""How well the past tasks determine the prior itself."""
