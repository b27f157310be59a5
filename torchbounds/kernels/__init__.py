"""Operations that read θ: traced formulas and torch references, LLVM in cpu/, Triton in cuda/."""
