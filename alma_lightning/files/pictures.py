"""Image files of any usual kind, brought to one form: a small, square, upright RGB JPEG."""

import base64
import hashlib
import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageOps

from alma_lightning.errors import InputError, require, require_extra
from alma_lightning.files import archives
from alma_lightning.files.cells import IMAGE_BYTES, NO_VALUE, strings
from alma_lightning.files.table import File

NO_ACCESS = "cannot be read"  # the fault may pass while the file stays the same
MOST_PIXELS = 89_000_000  # where Pillow itself begins to warn
_SENT_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF")  # some others are read by running a program
_FOURTEEN_BITS = 2**14
_HEIC = (".heic", ".heif")
SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp", ".gif", *_HEIC)
Picture = Path | bytes  # a file, or its content


@dataclass(eq=False, slots=True)
class Decoded:
    """A cell whose picture was read ahead. As text, it is what was written."""

    written: str
    picture: Picture
    image: np.ndarray  # uint8 (size, size, 3)
    fault: str

    def __str__(self) -> str:
        return self.written


def in_cells(column: pd.Series, folder: Path) -> np.ndarray:
    """(rows,) each cell's Picture, or None. One that is Decoded stays so."""
    pictures = np.full(len(column), None)
    for row, (cell, name) in enumerate(zip(column.tolist(), strings(column).to_pylist(), strict=True)):
        if isinstance(cell, Decoded) or (isinstance(cell, bytes) and IMAGE_BYTES.match(cell)):
            pictures[row] = cell
        elif name.lower() not in NO_VALUE:
            pictures[row] = File(folder, name).path
    any(_opens_as_heic(picture) for picture in pictures if isinstance(picture, Picture))
    return pictures


def identity(picture: Picture) -> tuple[object, ...]:
    """What changes when the picture does."""
    return (
        archives.stamp(picture)
        if isinstance(picture, Path)
        else (hashlib.blake2b(picture, digest_size=16).hexdigest(),)
    )


def exists(picture: Picture) -> bool:
    return not isinstance(picture, Path) or (archives.archive_of(picture) or picture).exists()


def name_of(picture: Picture) -> str:
    return str(picture) if isinstance(picture, Path) else "the picture in its cell"


def pack(source: Picture, size: int) -> bytes:
    """Training and prediction both go through this, so that they see the same pixels."""
    _opens_as_heic(source)
    name = name_of(source)
    try:
        with (
            archives.opened(source) if isinstance(source, Path) else io.BytesIO(source) as raw,
            Image.open(raw) as file,
        ):
            if file.width * file.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            file.draft(None, (2 * size, 2 * size))
            ambiguity = _ambiguity(file)
            picture = ImageOps.fit(_rgb(ImageOps.exif_transpose(file)), (size, size))
    except Image.DecompressionBombError as error:
        raise InputError(f"{name} has over {MOST_PIXELS:,} pixels") from error
    except FileNotFoundError as error:
        raise InputError(f"{name} does not exist") from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        if isinstance(error, OSError) and error.errno:
            raise InputError(f"{name} {NO_ACCESS} ({error.strerror})") from error
        raise InputError(f"{name} is damaged or is no image") from error
    require(not ambiguity, f"{name} {ambiguity}")
    packed = io.BytesIO()
    picture.save(packed, "JPEG", quality=95, subsampling=0)
    return packed.getvalue()


def from_base64(cell: str) -> tuple[bytes, str]:
    """The content of a whole image, and the suffix of its format. A data URL serves too."""
    try:
        content = base64.b64decode("".join(cell.rpartition(",")[2].split()), validate=True)
        with Image.open(io.BytesIO(content), formats=["HEIF"] if _opens_as_heic(content) else _SENT_FORMATS) as file:
            if file.width * file.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            file.draft(None, (64, 64))
            file.load()
            ambiguity, suffix = _ambiguity(file), f".{file.format}".lower()
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"has over {MOST_PIXELS:,} pixels. Send a smaller image.") from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        raise InputError(f"is no whole image in base64. Send one of {', '.join(_SENT_FORMATS)}, HEIC.") from error
    require(not ambiguity, f"{ambiguity}.")
    return content, suffix


def preview(file: Path, size: int) -> bytes:
    """The whole picture as a JPEG, which any browser shows."""
    _opens_as_heic(file)
    with archives.opened(file) as raw, Image.open(raw) as picture:
        picture.draft(None, (size, size))
        ImageOps.contain(_rgb(ImageOps.exif_transpose(picture)), (size, size)).save(packed := io.BytesIO(), "JPEG")
    return packed.getvalue()


def _opens_as_heic(picture: Picture) -> bool:
    """Pillow learns that format only once it is needed."""
    if is_heic := picture[4:10] == b"ftyphe" if isinstance(picture, bytes) else picture.suffix.lower() in _HEIC:
        require_extra("pillow_heif", "heic").register_heif_opener()
    return is_heic


def pixels(source: Picture | Decoded, size: int) -> np.ndarray:
    """uint8 (size, size, 3)"""
    if not isinstance(source, Decoded):
        return unpack(pack(source, size))
    require(not source.fault, source.fault)
    return source.image if len(source.image) == size else pixels(source.picture, size)


def unpack(packed: bytes) -> np.ndarray:
    return np.asarray(Image.open(io.BytesIO(packed), formats=["JPEG"]))


def _ambiguity(file: Image.Image) -> str:
    """Why there is no telling what the picture is, if so. A smaller second page, or a camera's, is a preview."""
    if getattr(file, "n_frames", 1) > 1 and file.format != "MPO":
        size = file.size
        file.seek(1)
        if file.size == size:
            return "has several pages. Save the one that you mean as a file of its own"
        file.seek(0)
    if file.mode.startswith("I;16") and 0 < np.asarray(file).max() < _FOURTEEN_BITS:
        return "uses at most 14 of its 16 bits, and would be nearly black. Save it at full range, or in 8 bits"
    return ""


def _rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith(("I", "F")):  # Pillow would clip these to 8 bits, not scale them
        values = np.nan_to_num(np.asarray(picture))
        picture = Image.fromarray((values / _white(values) * 255).round().clip(0, 255).astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def _white(values: np.ndarray) -> float:
    """A file of floats or 32-bit integers does not say what white is. It is the first usual scale that fits."""
    if values.dtype.itemsize == 2:
        return 65535
    brightest = float(values.max())
    return next((white for white in (1, 255, 65535) if brightest <= 1.1 * white), brightest)
