"""One of two ranks that start from different weights, and never share their buffers by DDP."""

import sys

import torch
import torch.distributed as dist
from torch import nn

import torchbounds as tb

rank, folder = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", f"file://{folder}/meet", world_size=2, rank=rank)
torch.manual_seed(rank)
network = nn.Sequential(nn.Linear(3, 4).requires_grad_(False), nn.Linear(4, 2))
model = tb.nn.Stochastic(network, tb.Gaussian(0.1))
parallel = nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
x = torch.randn(9, 3)
(parallel(x).sum() + model.kl()).backward()
print(tb.nn.certify_risk(parallel, (x, torch.ones(9)), passes=1).kl)
dist.barrier()
dist.destroy_process_group()
