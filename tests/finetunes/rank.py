"""One of two ranks: it tunes with and without a run, and takes one step of DDP under the prior."""

import sys

import torch
import torch.distributed as dist
from torch import nn

import torchbounds as tb

rank, folder = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", f"file://{folder}/meet", world_size=2, rank=rank)
base, past, x = torch.load(f"{folder}/job.pt", weights_only=False)
stored = tb.nn.tune(base, past, run=f"{folder}/run", distributed=True).prior
unstored = tb.nn.tune(base, past, distributed=True).prior
model = tb.nn.Adapted(base, stored)
parallel = nn.parallel.DistributedDataParallel(model)
(parallel(x[rank]).square().sum() + model.penalty()).backward()
torch.save(
    [stored.vectors.clone(), unstored.vectors.clone(), model.shared.grad], f"{folder}/{rank}.pt"
)
dist.barrier()
dist.destroy_process_group()
