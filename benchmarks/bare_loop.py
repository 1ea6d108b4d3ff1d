"""A backbone over a folder of photos, with nothing of ALMA's: python -m benchmarks.bare_loop BACKBONE SIZE FOLDER"""

import sys
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image, ImageOps
from torch.utils.data import DataLoader


class Photos:
    def __init__(self, files, size):
        self.files, self.size = files, size

    def __len__(self):
        return len(self.files)

    def __getitem__(self, number):
        with Image.open(self.files[number]) as photo:
            return np.array(ImageOps.fit(photo.convert("RGB"), (self.size, self.size))), number


def batches(files, size, device, workers, **settings):
    for images, numbers in DataLoader(Photos(files, size), 32, num_workers=workers, **settings):
        yield images.to(device).permute(0, 3, 1, 2).float().div_(255).sub_(0.45).div_(0.225), numbers


@torch.inference_mode()
def embed(name, size, files, device="cpu", workers=0):
    backbone = timm.create_model(name, num_classes=0).eval().to(device, memory_format=torch.channels_last)
    return torch.cat([backbone(images).cpu() for images, _ in batches(files, size, device, workers)])


if __name__ == "__main__":
    embed(sys.argv[1], int(sys.argv[2]), list(Path(sys.argv[3], "images").rglob("*.jpg")))
