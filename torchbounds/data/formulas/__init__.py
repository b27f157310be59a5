"""Model formulas in lme4's syntax. Nothing in a formula is ever run as Python."""
