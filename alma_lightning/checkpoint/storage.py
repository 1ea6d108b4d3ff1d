"""Checkpoints are written atomically and read without running code."""

import io
import json
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from alma_lightning.checkpoint import format1, format2
from alma_lightning.errors import InputError, require
from alma_lightning.files.atomic import replacing
from alma_lightning.files.tables import require_file

FORMAT = 3
_LIGHTNING = re.compile(r"(2\.[1-9]\d*|[3-9]\.\d+)\.\d+(\.?[a-z]+\d+)*")  # Lightning migrates older ones unchecked
_UPGRADES = {1: format1.upgrade, 2: format2.upgrade}  # each brings a checkpoint of that format to the next


def plain_data(settings: Any) -> Any:
    """NumPy's numbers and paths would make a checkpoint that cannot be loaded safely."""

    def simpler(value: Any) -> Any:
        require(isinstance(value, Path) or hasattr(value, "tolist"), f"A checkpoint cannot hold the setting {value!r}.")
        return str(value) if isinstance(value, Path) else value.tolist()

    return json.loads(json.dumps(settings, default=simpler))


def save(checkpoint: dict[str, Any], path: Path) -> None:
    # Through memory, because torch reports a full disk as an obscure RuntimeError.
    content = io.BytesIO()
    torch.save(checkpoint, content)
    with replacing(path) as draft:
        draft.write_bytes(content.getbuffer())


def load(path: Path) -> dict[str, Any]:
    require_file(path)
    with reading(path):
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch does not check the sums
                raise zipfile.BadZipFile
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        version = checkpoint["alma"]["format"]
        require(version <= FORMAT, f"{path} has format {version}, but this ALMA reads up to {FORMAT}. Upgrade ALMA.")
        upgrade(checkpoint)
        if "state_dict" not in checkpoint or not _LIGHTNING.fullmatch(checkpoint["pytorch-lightning_version"]):
            raise LookupError
    # Lightning would import what these name.
    return {key: value for key, value in checkpoint.items() if "hyper_parameters" not in key}


def upgrade(checkpoint: dict[str, Any]) -> None:
    """Bring a checkpoint to today's format, in place."""
    while checkpoint["alma"]["format"] < FORMAT:
        _UPGRADES[checkpoint["alma"]["format"]](checkpoint)


@contextmanager
def reading(path: Path | str) -> Iterator[None]:
    """Whatever a foreign file makes go wrong becomes one line."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the readers of torch, skops and the backbones share no base class
        raise InputError(f"{path} is damaged or is not an ALMA checkpoint. Use the one that `fit` wrote.") from error
