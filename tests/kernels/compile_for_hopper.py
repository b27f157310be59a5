"""Compiles the Triton launches that the parity cases make, for sm_90, and says what came out.

Nothing runs, so every result is unset memory. No route may depend on a value.
"""

import json
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import torchbounds as tb
from scripts.benchmarks.families import families, layer
from tests.kernels.cases import CAPPED, CASES, results, weights
from torchbounds.kernels import dispatch
from torchbounds.kernels.cuda import launch

POINTERS = {
    torch.float64: "fp64",
    torch.float32: "fp32",
    torch.bfloat16: "bf16",
    torch.int64: "i64",
}
OPTIONS = "num_warps", "launch_cooperative_grid", "maxnreg"
compiled = {}


def compile_instead(kernel, grid, like, *arguments, **named):
    options = {name: named.pop(name) for name in OPTIONS if name in named}
    options["enable_fp_fusion"] = True
    given = dict(zip(kernel.arg_names, arguments, strict=False)) | named
    fixed = {p.name for p in kernel.params if p.is_constexpr}
    # As in a real launch, None and 1 become constants.
    ones = {k for k, v in given.items() if isinstance(v, int) and v == 1}
    fixed |= (ones - {*kernel.do_not_specialize}) | {k for k, v in given.items() if v is None}
    kinds = {k: f"*{POINTERS[v.dtype]}" if torch.is_tensor(v) else "i32" for k, v in given.items()}
    signature = {k: "constexpr" if k in fixed else kinds[k] for k in kernel.arg_names}
    source = ASTSource(kernel, signature, {k: given[k] for k in fixed})
    binary = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options)
    traits = {
        kernel.__name__: True,
        "cooperative": "launch_cooperative_grid" in options,
        "resident": "(0 + lane)" in kernel.src,
    }
    compiled[binary.hash] = {
        "cubin": len(binary.asm["cubin"]),
        "target": re.search(r"\.target (\w+)", binary.asm["ptx"])[1],
        "kinds": [name for name, holds in traits.items() if holds],
    }


def unchecked(*arguments, bound=tb.regret_bound, **options):
    return bound(*arguments, **options, check=False)


if __name__ == "__main__":
    launch.launch, launch.processors = compile_instead, lambda device: 132
    tb.regret_bound = unchecked
    jobs = [(name, torch.float32) for name in (*CASES, "capped")]
    jobs += [("laplace", torch.float64), ("one level", torch.bfloat16)]
    part, parts = map(int, sys.argv[1:] or (0, 1))
    with dispatch.using("cuda"):
        for name, dtype in jobs[part::parts]:
            results(name, weights(CASES.get(name, CAPPED)[2], dtype))
        for name in ["student-t", "horseshoe", "scale-mixture"][part::parts]:
            inputs = [x.requires_grad_() for x in layer((64, 64))]
            kl = tb.kl_divergence(families(64)[name], *inputs, check=False)
            torch.autograd.grad(kl.sum(), inputs)
    print(json.dumps(compiled))
