"""CPU kernels: LLVM code for traced formulas, and a few numba loops written by hand."""
