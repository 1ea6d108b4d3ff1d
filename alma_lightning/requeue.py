"""Requeueing under SLURM.

Lightning's handler saves a checkpoint and waits for the other ranks, which may be in another collective. A job can be
killed at any moment and go on from its last.ckpt, so this one only asks SLURM to requeue. Lightning leaves it in place.
"""

import multiprocessing
import os
import shutil
import signal
import subprocess
import threading
from contextlib import suppress
from multiprocessing import forkserver
from pathlib import Path
from types import FrameType

from alma_lightning.errors import warn


class _Handler:
    def __init__(self, last: Path | None) -> None:
        self.last, self.process = last, os.getpid()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        is_worker = os.getpid() != self.process  # SLURM signals every process of a job
        if is_worker or os.environ.get("SLURM_PROCID", "0") != "0" or os.environ.get("LOCAL_RANK", "0") != "0":
            return
        if self.last and self.last.exists():  # a program that passes no `ckpt_path` is resumed by Lightning from this
            draft = self.last.with_name(f".{os.getpid():08x}.draft.requeue")
            with suppress(OSError):
                shutil.copy(self.last, draft)
                draft.replace(self.last.with_name("hpc_ckpt_1.ckpt"))
        job = os.environ["SLURM_JOB_ID"]
        if "SLURM_ARRAY_JOB_ID" in os.environ:
            job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
        if not shutil.which("scontrol") or subprocess.run(["scontrol", "requeue", job], check=False).returncode:
            warn(f"SLURM did not requeue job {job}. If it is stopped, submit it again, and it goes on.")


def on_signal(number: int | None = None, last: Path | None = None) -> None:
    """A handler of the user's own stays."""
    if "SLURM_JOB_ID" in os.environ and threading.current_thread() is threading.main_thread():
        number = number or signal.SIGUSR1
        if signal.getsignal(number) == signal.SIG_DFL or isinstance(signal.getsignal(number), _Handler):
            signal.signal(number, _Handler(last))
            _shield_workers(number)


def _shield_workers(number: int) -> None:
    """Workers that come from a fork server have no handler, and would die of the signal. They inherit its mask."""
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    if method == "forkserver":
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [number])
        try:
            forkserver.ensure_running()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


def never() -> None:
    if "SLURM_JOB_ID" in os.environ and isinstance(signal.getsignal(signal.SIGUSR1), _Handler):
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)


def was_requeued() -> bool:
    return int(os.environ.get("SLURM_RESTART_COUNT", 0)) > 0
