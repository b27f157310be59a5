"""Tasks made from Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), and ways to learn them."""

import copy
import gzip
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

import torchbounds as tb

FOLDER = Path("/usr/share/datasets/fashion-mnist")  # from Debian's dataset-fashion-mnist
Method = Callable[[Tensor, Tensor], nn.Module]


def read(folder: Path = FOLDER) -> tuple[Tensor, Tensor]:
    """The 60,000 training images, (60000, 1, 28, 28) in [0, 1], and their labels."""
    pixels = gzip.decompress((folder / "train-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((folder / "train-labels-idx1-ubyte.gz").read_bytes())
    images = torch.tensor(np.frombuffer(pixels, np.uint8, offset=16)).view(-1, 1, 28, 28) / 255
    return images, torch.tensor(np.frombuffer(labels, np.uint8, offset=8)).long()


def turned_and_shifted(images: Tensor) -> Tensor:
    """All by one angle of up to 0.4 radians, and one shift of up to 6% of the width."""
    angle, right, down = (2 * torch.rand(3) - 1) * torch.tensor([0.4, 0.12, 0.12])
    matrix = torch.tensor([[angle.cos(), -angle.sin(), right], [angle.sin(), angle.cos(), down]])
    grid = functional.affine_grid(matrix.expand(len(images), 2, 3), images.shape, False)
    return functional.grid_sample(images, grid.to(images), align_corners=False)


def train(
    network: nn.Module, images: Tensor, labels: Tensor, steps: int = 300, batch: int = 128
) -> nn.Module:
    """An ordinary fine-tune, with no prior."""
    optimizer = torch.optim.Adam(_trainable(network), 0.003)
    for _ in range(steps):
        rows = torch.randint(len(images), (batch,))
        optimizer.zero_grad()
        functional.cross_entropy(network(images[rows]), labels[rows]).backward()
        optimizer.step()
    return network


def averaged(networks: Sequence[nn.Module]) -> nn.Module:
    mean = copy.deepcopy(networks[0])
    with torch.no_grad():
        for weight, *theirs in zip(*map(_trainable, [mean, *networks]), strict=True):
            weight.copy_(torch.stack(theirs).mean(0))
    return mean


def under(base: nn.Module, prior: tb.nn.NetworkPrior, steps: int = 100) -> Method:
    def adapt(images: Tensor, labels: Tensor) -> nn.Module:
        model = tb.nn.Adapted(base, prior)
        _to_the_mode(model, model.penalty, 0.1, images, labels, steps)
        return model.merged()

    return adapt


def weight_decay(center: nn.Module, scale: float, steps: int = 100) -> Method:
    """The prior N(center, scale²), with the same steps in its own units."""

    def adapt(images: Tensor, labels: Tensor) -> nn.Module:
        model = copy.deepcopy(center)
        pairs = list(zip(_trainable(model), _trainable(center), strict=True))

        def penalty() -> Tensor:
            return sum((x - start.detach()).square().sum() for x, start in pairs) / (2 * scale**2)

        _to_the_mode(model, penalty, 0.1 * scale, images, labels, steps)
        return model

    return adapt


@torch.no_grad()
def score(network: nn.Module, images: Tensor, labels: Tensor) -> tuple[float, float]:
    """The mean log-loss, and the share that is wrong."""
    logits = network(images)
    wrong = (logits.argmax(1) != labels).float().mean()
    return functional.cross_entropy(logits, labels).item(), wrong.item()


def _to_the_mode(
    model: nn.Module,
    penalty: Callable[[], Tensor],
    rate: float,
    images: Tensor,
    labels: Tensor,
    steps: int,
) -> None:
    optimizer = torch.optim.Adam(_trainable(model), rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        (functional.cross_entropy(model(images), labels, reduction="sum") + penalty()).backward()
        optimizer.step()
        schedule.step()


def _trainable(network: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in network.parameters() if weight.requires_grad]
