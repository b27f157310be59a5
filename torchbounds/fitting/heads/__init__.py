"""Priors for few-shot heads: softmax tasks on embeddings, whose labels mean nothing across tasks.

Every class's weights have one zero-mean Gaussian prior. `scatter` proposes its covariance from the
past classes, `search` tunes that by how later rows are predicted, and `mode` solves each task.
"""
