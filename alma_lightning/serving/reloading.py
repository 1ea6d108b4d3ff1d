"""A running service takes up the checkpoint that `alma update` has put in the place of its own."""

import sys
from pathlib import Path
from threading import Lock

import torch

from alma_lightning.errors import InputError
from alma_lightning.inference.loading import load
from alma_lightning.serving.service import Service


class Checkpoint:
    def __init__(self, path: Path, trust: bool, device: torch.device) -> None:
        self._path, self._trust, self._device, self._loading = path, trust, device, Lock()
        self._seen = self._stamp()  # first, so that no change goes unnoticed
        self.first_model = load(path, trust).to(device)

    def follow(self, service: Service) -> None:
        """Before each request. If the new file is of no use, the old model stays."""
        with self._loading:
            if (stamp := self._stamp()) in (self._seen, None):
                return
            self._seen = stamp
            try:
                if (model := load(self._path, self._trust)).fingerprint != service.model.fingerprint:
                    service.take_up(model.to(self._device))
                    print(f"Model {model.fingerprint} decides from now on.", flush=True)
            except InputError as error:
                print(f"Warning: {self._path} has changed, and is not used. {error}", file=sys.stderr, flush=True)

    def _stamp(self) -> tuple[int, ...] | None:
        try:
            stat = self._path.stat()
        except OSError:
            return None
        return stat.st_ino, stat.st_mtime_ns, stat.st_size
