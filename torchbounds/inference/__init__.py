"""The learner's log-loss on tasks, its gradient in the prior, and the posterior.

Everything here is in standardised units and float64, with B tasks in G groups and D weights.
"""
