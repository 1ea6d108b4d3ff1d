"""Checkpoints are written atomically and read without running code."""

import hashlib
import io
import json
import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from alma_lightning.checkpoint import format1, format2, format3, rows
from alma_lightning.errors import InputError, require
from alma_lightning.files.atomic import ANYONE, mode_like, replacing, writing
from alma_lightning.files.opening import require_file

FORMAT = 4
_LIGHTNING = re.compile(r"(2\.[1-9]\d*|[3-9]\.\d+)\.\d+(\.?[a-z]+\d+)*")  # Lightning migrates older ones unchecked
_UPGRADES = {1: format1.upgrade, 2: format2.upgrade, 3: format3.upgrade}  # each brings that format to the next


def plain_data(settings: Any) -> Any:
    """NumPy's numbers and paths would make a checkpoint that cannot be loaded safely."""

    def simpler(value: Any) -> Any:
        require(isinstance(value, Path) or hasattr(value, "tolist"), f"A checkpoint cannot hold the setting {value!r}.")
        return str(value) if isinstance(value, Path) else value.tolist()

    return json.loads(json.dumps(settings, default=simpler))


def save(checkpoint: dict[str, Any], path: Path) -> None:
    """A finished model's cases go to a file beside it. A job under way keeps them, and is as private as its table."""
    saved = checkpoint["alma"]
    model, mode = saved["model"], saved["record"]["mode"]
    model_mode = ANYONE if model["calibrated"] and not model["keeps_rows"] else mode
    if not (model["calibrated"] and model["held_out"]):
        _write(_packed(checkpoint), path, model_mode)
        return
    saved, private = rows.parted(saved)
    saved["rows"] = hashlib.blake2b(content := _packed(private)).hexdigest()
    # Whenever this is killed, the checkpoint that stands has its rows.
    _write(content, new_rows := rows.rows_under_way(path, saved["rows"]), mode)
    try:
        _write(_packed(checkpoint | {"alma": saved}), path, model_mode)
    except InputError:
        new_rows.unlink()
        raise
    with writing(rows.rows_file(path)):
        new_rows.replace(rows.rows_file(path))


def _packed(content: dict[str, Any]) -> bytes:
    """Through memory, because torch reports a full disk as an obscure RuntimeError."""
    packed = io.BytesIO()
    torch.save(content, packed)
    return packed.getvalue()


def _write(content: bytes, path: Path, mode: int) -> None:
    with replacing(path, mode) as draft:
        draft.write_bytes(content)


def load(path: Path) -> dict[str, Any]:
    """With its cases, if their file is beside it under the checkpoint's name or its first one."""
    checkpoint = load_without_rows(path)
    with reading(path):
        digest, source = checkpoint["alma"].pop("rows", None), path
        for file in (
            (rows.rows_file(path), path.with_name(rows.ROWS), rows.rows_under_way(path, digest)) if digest else ()
        ):
            if os.access(file, os.R_OK) and hashlib.blake2b(content := file.read_bytes()).hexdigest() == digest:
                private = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
                checkpoint["alma"], source = rows.joined(checkpoint["alma"], private), file
                break
        checkpoint["alma"]["record"]["mode"] &= mode_like(source)
    return checkpoint


def load_without_rows(path: Path) -> dict[str, Any]:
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
