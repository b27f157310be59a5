"""`Exact`'s search pass for pooled noise, fused for the CPU.

LAPACK spends its time on calls when the matrices are this small. Here the innermost loops run
across tasks instead, so each step of the Cholesky factorisation is one vector operation.
"""

import numpy as np
from torch import Tensor

from torchbounds.kernels.cpu.loops import array, loop, over_rows

_LANES = 64


@loop
def _add_sums(
    root: np.ndarray,
    target: np.ndarray,
    loc: np.ndarray,
    factor: np.ndarray,
    variance: float,
    products: np.ndarray,
    scores: np.ndarray,
    half_log_det: np.ndarray,
) -> None:
    n = len(loc)
    white, signal, lower = (
        np.empty((n, n + 1, _LANES)),
        np.empty((n, n, _LANES)),
        np.empty((n, n, _LANES)),
    )
    score, total = np.empty((n + 1, _LANES)), np.empty(_LANES)
    for start in range(0, len(root), _LANES):
        lanes = min(_LANES, len(root) - start)
        for t in range(lanes):
            for i in range(n):
                white[i, n, t] = target[start + t, i]
                for j in range(n):
                    white[i, j, t] = root[start + t, i, j]
        signal[:] = 0.0
        for i in range(n):
            for k in range(n):
                for t in range(lanes):
                    white[i, n, t] -= white[i, k, t] * loc[k]
                for j in range(n):
                    entry = factor[k, j]
                    for t in range(lanes):
                        signal[i, j, t] += white[i, k, t] * entry
        for i in range(n):
            for j in range(i + 1):
                total[:] = variance if i == j else 0.0
                for k in range(n):
                    for t in range(lanes):
                        total[t] += signal[i, k, t] * signal[j, k, t]
                for k in range(j):
                    for t in range(lanes):
                        total[t] -= lower[i, k, t] * lower[j, k, t]
                # The diagonal holds reciprocals. A failed pivot gives NaN, which reaches the loss.
                if i == j:
                    for t in range(lanes):
                        lower[i, i, t] = 1 / np.sqrt(total[t])
                        half_log_det[0] -= np.log(lower[i, i, t])
                else:
                    for t in range(lanes):
                        lower[i, j, t] = total[t] * lower[j, j, t]
            for j in range(n + 1):
                for t in range(lanes):
                    total[t] = white[i, j, t]
                for k in range(i):
                    for t in range(lanes):
                        total[t] -= lower[i, k, t] * white[k, j, t]
                for t in range(lanes):
                    white[i, j, t] = total[t] * lower[i, i, t]
        for i in range(n + 1):
            for j in range(i + 1):
                total[:] = 0.0
                for k in range(n):
                    for t in range(lanes):
                        total[t] += white[k, i, t] * white[k, j, t]
                products[i, j] += total[:lanes].sum()
                if i == n:
                    for t in range(lanes):
                        score[j, t] = total[t]
        for i in range(n):
            for j in range(i + 1):
                both = 0.0
                for t in range(lanes):
                    both += score[i, t] * score[j, t]
                scores[i, j] += both


def pooled_sums(
    root: Tensor, target: Tensor, loc: Tensor, factor: Tensor, noise: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Sums over tasks of MᵀV⁻¹M for M = [root, residual], of score scoreᵀ, and of ½ ln det V."""
    n, shared = len(loc), (array(loc.contiguous()), array(factor.contiguous()), noise**2)

    def work(block: np.ndarray, rows: slice, *sums: np.ndarray) -> None:
        _add_sums(block, array(target, rows), *shared, *sums)

    shapes = (n + 1, n + 1), (n, n), (1,)
    sums = over_rows(root, work, [root.new_empty(shape) for shape in shapes])
    products, scores, half_log_det = (part for part in sums if part is not None)
    return products + products.tril(-1).T, scores + scores.tril(-1).T, half_log_det
