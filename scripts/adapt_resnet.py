"""The whole job on a pretrained model: fine-tune it for past tasks, tune a prior, and use that.

The model is the first three stages of timm/resnet18.a1_in1k, in which batch norm and a new head
move. Each task turns and shifts Fashion-MNIST in a way of its own. Needs the `benchmark` extra.
"""

import argparse
import copy
from pathlib import Path

import torch
from benchmarks import fashion
from benchmarks.resnet import resnet18
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

import torchbounds as tb
from torchbounds.devices import resolve_device

MODEL = "timm/resnet18.a1_in1k"
DECAY_SCALES = 0.01, 0.03, 0.1, 0.3


def pretrained(file: str) -> nn.Module:
    network, weights = resnet18(stages=3, classes=10), load_file(file)
    body = {name: weights[name] for name in network.state_dict() if not name.startswith("fc.")}
    network.load_state_dict(network.state_dict() | body)
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            layer.requires_grad_(False)
    return network


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/resnet"), help="a new folder")
    parser.add_argument("--images", type=Path, default=fashion.FOLDER, help="Fashion-MNIST's files")
    parser.add_argument("--weights", help=f"a .safetensors file, in place of fetching {MODEL}")
    parser.add_argument("--past", type=int, default=24, help="how many checkpoints")
    parser.add_argument("--new", type=int, default=8, help="how many new tasks, of 50 rows each")
    parser.add_argument("--steps", type=int, default=100, help="of each fine-tune")
    parser.add_argument("--device", type=resolve_device, default="auto")
    asked = parser.parse_args()
    if asked.out.exists():
        parser.error(f"{asked.out} exists; give a new folder with --out")
    if not asked.images.is_dir():
        parser.error(f"{asked.images} is absent; install dataset-fashion-mnist, or give --images")
    if asked.weights is None:
        from huggingface_hub import hf_hub_download

        asked.weights = hf_hub_download(MODEL, "model.safetensors")
    torch.manual_seed(0)
    images, labels = (x.to(asked.device) for x in fashion.read(asked.images))
    for_base, for_past, for_new = torch.arange(len(images)).tensor_split(3)

    def in_color(gray: Tensor) -> Tensor:
        return ((gray - 0.45) / 0.225).expand(-1, 3, -1, -1)

    def task(among: Tensor, count: int) -> tuple[Tensor, Tensor]:
        rows = among[torch.randperm(len(among))[:count]]
        return in_color(fashion.turned_and_shifted(images[rows])), labels[rows]

    base = pretrained(asked.weights).to(asked.device)
    fashion.train(base, in_color(images[for_base]), labels[for_base], 5 * asked.steps, 64).eval()
    (asked.out / "past").mkdir(parents=True)
    save_file(base.state_dict(), asked.out / "base.safetensors")
    past = []
    for number in range(asked.past):
        past.append(fashion.train(copy.deepcopy(base), *task(for_past, 2000), asked.steps, 64))
        save_file(past[-1].state_dict(), asked.out / "past" / f"task{number}.safetensors")

    files = asked.out / "base.safetensors", asked.out / "past"
    print(tb.nn.tune(*files, run=asked.out / "prior", device=asked.device), flush=True)

    prior, mean = tb.load_prior(asked.out / "prior"), fashion.averaged(past)
    methods = {"the tuned prior": fashion.under(base, prior, asked.steps)}
    for name, center in ("the base", base), ("the checkpoints' mean", mean):
        for scale in DECAY_SCALES:
            label = f"weight decay towards {name}, scale {scale}"
            methods[label] = fashion.weight_decay(center, scale, asked.steps)
    new = [task(for_new, 1050) for _ in range(asked.new)]
    for name, adapt in methods.items():
        scores = [fashion.score(adapt(x[:50], y[:50]), x[50:], y[50:]) for x, y in new]
        loss, wrong = torch.tensor(scores).mean(0).tolist()
        print(f"{loss:.3f} nats, {wrong:.1%} wrong: {name}", flush=True)


if __name__ == "__main__":
    main()
