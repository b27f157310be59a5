"""The parts of `Learner`, whose posterior is a mixture of Gaussians that each row updates.

Tensors are float64. After the tasks' axes (…) comes one for the J Gaussians, on D weights.
"""
