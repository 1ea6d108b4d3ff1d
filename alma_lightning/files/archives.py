"""Files within tar archives, each under a path such as photos.tar/a.jpg. Nothing is unpacked, and nothing is run."""

import io
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import IO


class Members:
    """The files of an open archive, in their order. Damage costs only those that it touches."""

    def __init__(self, archive: IO[bytes]) -> None:
        self._archive, self.damaged_at = archive, list[int]()  # in bytes

    def __iter__(self) -> Iterator[tuple[tarfile.TarInfo, IO[bytes] | None]]:
        end, is_closed = 0, False
        with (
            suppress(tarfile.TarError, EOFError),
            tarfile.open(fileobj=self._archive, mode="r:", ignore_zeros=True) as tar,
        ):
            for member in tar:
                if member.offset > end:
                    self.damaged_at.append(end)
                end = tar.offset
                if member.isfile():
                    yield member, tar.extractfile(member)
            is_closed = not self._is_filled(end)
        if not is_closed:
            self.damaged_at.append(end)

    def _is_filled(self, place: int) -> bool:
        """An archive ends in zeros, which is all that tells a whole one from one that was cut between two files."""
        self._archive.seek(place)
        return self._archive.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE)


def archive_of(path: Path) -> Path | None:
    if ".tar" not in str(path):
        return None
    return next((folder for folder in path.parents if folder.suffix == ".tar" and folder.is_file()), None)


def opened(path: Path) -> IO[bytes]:
    """A file by itself or within an archive."""
    if not (archive := archive_of(path)):
        return path.open("rb")
    places = _places(archive, archive.stat().st_mtime_ns)
    if (name := path.relative_to(archive).as_posix()) not in places:
        raise FileNotFoundError(path)
    start, size = places[name]
    with archive.open("rb") as file:
        file.seek(start)
        if len(content := file.read(size)) < size:
            raise EOFError(path)
    return io.BytesIO(content)


def stamp(path: Path) -> tuple[object, ...]:
    """What changes when the file does."""
    with suppress(OSError, ValueError):
        stat = (archive_of(path) or path).stat()
        return str(path.absolute()), stat.st_size, stat.st_mtime_ns
    return (str(path.absolute()),)


@lru_cache(maxsize=80)  # an epoch mixes its rows among fewer
def _places(archive: Path, written: int) -> dict[str, tuple[int, int]]:
    """Each member's start and size. The time at which it was `written` keeps it from being taken for its past."""
    with archive.open("rb") as file:
        return {member.name.removeprefix("./"): (member.offset_data, member.size) for member, _ in Members(file)}
