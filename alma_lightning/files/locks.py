"""One writer at a time. The system lifts a lock when its process dies, unless the file system has no `flock`."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from alma_lightning import requeue
from alma_lightning.errors import InputError
from alma_lightning.files.atomic import writing


class Lock:
    def __init__(self, file: Path, refusal: str = "") -> None:
        """Without a `refusal`, it waits for its turn."""
        self._file, self._refusal = file, refusal
        self._lock, self._holder = FileLock(file, blocking=not refusal, is_singleton=True), file.with_suffix(".job")

    def __enter__(self) -> Self:
        self.acquire()
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def acquire(self) -> None:
        """Without `flock`, a killed job leaves a marker. SLURM starts a job again only once its last run has ended."""
        job = os.environ.get("SLURM_JOB_ID")
        with writing(self._file.parent):
            self._file.parent.mkdir(parents=True, exist_ok=True)
            if requeue.was_requeued() and self._holder.exists() and self._holder.read_text() == job:
                self._file.unlink(missing_ok=True)
            try:
                self._lock.acquire()
            except Timeout as error:
                raise InputError(f"{self._refusal} If none is running, delete {self._file}.") from error
            self._holder.unlink(missing_ok=True)
            if job:
                self._holder.write_text(job)

    @property
    def is_held(self) -> bool:
        return self._lock.is_locked

    def release(self, tidy: bool = False) -> None:
        """With `tidy`, it leaves no file."""
        for file in [self._holder, *[self._file] * tidy] if self.is_held else ():
            with suppress(OSError):
                file.unlink(missing_ok=True)
        self._lock.release()
