"""What a `Stochastic` must do inside DistributedDataParallel."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


def enclosing() -> DistributedDataParallel | None:
    """The wrapper whose training step is now running, if there is one."""
    return DistributedDataParallel._active_ddp_module if torch.is_grad_enabled() else None


def share_buffers(model: nn.Module, wrapper: DistributedDataParallel) -> None:
    """Give every rank the first rank's prior, which `broadcast_buffers=False` leaves out."""
    for buffer in model.buffers():
        shared = buffer.clone(memory_format=torch.contiguous_format)
        dist.broadcast(shared, group=wrapper.process_group, group_src=0)
        buffer.data.copy_(shared)


def zero_from_every_parameter(model: nn.Module) -> Tensor:
    """Added to a draw, it tells `find_unused_parameters` that `kl()` will use them all."""
    zeros = [x.flatten()[:0].sum() for x in model.parameters() if x.requires_grad]
    return sum((zero.to(zeros[0]) for zero in zeros[1:]), zeros[0])
