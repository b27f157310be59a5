"""From a prior, a likelihood and rows to a posterior and a bound on the learner's log-loss.

Everything here is float64, with B tasks in G groups and D weights. `solve.Batch` is the way in.
"""
