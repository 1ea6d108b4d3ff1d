"""A file appears whole or not at all, and one that holds cases is no more readable than its source."""

import os
import secrets
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from alma_lightning.errors import InputError, require

OWNER_ONLY, ANYONE = 0o600, 0o666  # modes, of which the user's umask takes its share
_OTHERS_READ = 0o004


def mode_like(*sources: Path | str | None) -> int:
    """The mode for a file that holds what these do. A source's group keeps its rights only if it is this user's too."""
    stats = [file.stat() for source in sources if source and (file := Path(source).expanduser()).is_file()]
    mode = ANYONE if stats else OWNER_ONLY
    for stat in stats:
        is_open = stat.st_mode & _OTHERS_READ or stat.st_gid == os.getegid()
        mode &= stat.st_mode if is_open else OWNER_ONLY
    return mode | OWNER_ONLY


def remove_drafts(folder: Path) -> None:
    """Those that a killed run has left. The folder may hold a user's files too."""
    with writing(folder):
        for draft in folder.glob(f".{'[0-9a-f]' * 8}.draft.*"):
            draft.unlink()


@contextmanager
def replacing(target: Path, mode: int) -> Iterator[Path]:
    """Yield a path beside `target`, which takes its place if the block succeeds.

    Beside it, because a move from the system's temporary folder is a plain copy on most clusters.
    """
    draft = target.with_name(f".{secrets.token_hex(4)}.draft.{target.name}")  # nodes share process ids
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.touch(mode)
            yield draft
            with draft.open("rb+") as written:
                os.fsync(written.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def writing(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise InputError(f"Cannot write {target}: {cause}. Check the folder, its rights and free space.") from error


def write_text(target: Path, text: str, mode: int = ANYONE) -> None:
    with replacing(target, mode) as draft:
        draft.write_text(text, encoding="utf-8")


def require_room(needs: dict[Path, int], remedy: str) -> None:
    """For so many bytes in each folder, which need not exist yet."""
    of_disks = Counter[int]()
    for folder, size in needs.items():
        existing = next(part for part in (folder, *folder.absolute().parents) if part.exists())
        of_disks[disk := existing.stat().st_dev] += size
        free = shutil.disk_usage(existing).free
        found = f"This needs about {in_bytes(of_disks[disk])} on the disk of {folder}, and {in_bytes(free)} are free."
        require(of_disks[disk] <= free, f"{found} {remedy}")


def in_bytes(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"
