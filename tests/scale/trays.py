"""Generated photos, with shards and pieces so small that 200 cases make several."""

import numpy as np
import timm
import torch

from tests.datamodules.test_images import PHOTO, paint
from tests.support import CLASSES, MODALITIES, config, specimens

SMALL = {
    "alma_lightning.files.shards.SHARD_IMAGES": 30,
    "alma_lightning.modalities.stored._SHARD_ROWS": 30,
    "alma_lightning.cli.predicting.SLOW_PIECE": 20,
}
FROZEN = PHOTO | {"weights": "weights.pth"}


def photo_table():
    table, random = specimens(200).assign(file=[f"photos/{row}.png" for row in range(200)]), np.random.default_rng(0)
    for file, kind in zip(table.file, table.kind, strict=True):
        paint(file, CLASSES.index(kind), random)
    torch.save(timm.create_model("test_resnet").state_dict(), "weights.pth")
    return table


def photo_job(photo=FROZEN, **settings):
    return config(photo_table(), modalities=[photo, MODALITIES[2]], **settings)
