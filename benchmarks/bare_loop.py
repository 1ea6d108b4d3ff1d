"""Loops with nothing of ALMA's. To embed a folder of photos: python -m benchmarks.bare_loop BACKBONE SIZE FOLDER"""

import sys
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image, ImageOps
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader


class Photos:
    def __init__(self, files, size):
        self.files, self.size = files, size

    def __len__(self):
        return len(self.files)

    def __getitem__(self, number):
        with Image.open(self.files[number]) as photo:
            return np.array(ImageOps.fit(photo.convert("RGB"), (self.size, self.size)))


def batches(files, size, device, workers):
    for images in DataLoader(Photos(files, size), 32, num_workers=workers):
        yield images.to(device).permute(0, 3, 1, 2).float().div_(255).sub_(0.45).div_(0.225)


def mixed(device, precision):
    return torch.autocast(torch.device(device).type, torch.bfloat16, enabled=precision != "32-true")


@torch.inference_mode()
def embed(name, size, folder, device="cpu", workers=0, precision="32-true"):
    files = list(Path(folder, "images").rglob("*.jpg"))
    side = {"img_size": size} if timm.get_pretrained_cfg(name).fixed_input_size else {}
    backbone = timm.create_model(name, num_classes=0, **side).eval().to(device, memory_format=torch.channels_last)
    with mixed(device, precision):
        return torch.cat([backbone(images).cpu() for images in batches(files, size, device, workers)])


def descend(network, inputs, device, precision):
    """The labels are all alike, which takes as long as any."""
    optimizer = torch.optim.AdamW(network.parameters())
    for batch in inputs:
        with mixed(device, precision):
            loss = cross_entropy(network(batch), torch.zeros(len(batch), dtype=torch.long, device=device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def train(name, size, files, device, workers, precision):
    network = timm.create_model(name, num_classes=4).to(device, memory_format=torch.channels_last)
    descend(network, batches(files, size, device, workers), device, precision)


def steps(count, device, precision):
    """Of one perceptron, on as many rows a step as an ensemble's five members take together."""
    network = nn.Sequential(nn.Linear(97, 200), nn.ReLU(), nn.Linear(200, 50), nn.ReLU(), nn.Linear(50, 4))
    descend(network.to(device), [torch.randn(5 * 256, 97, device=device)] * count, device, precision)


if __name__ == "__main__":
    embed(sys.argv[1], int(sys.argv[2]), sys.argv[3])
