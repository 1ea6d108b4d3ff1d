"""A job's output folder: one writer at a time, and nothing earlier is destroyed."""

import json
import shutil
from itertools import count
from pathlib import Path

from alma_lightning.checkpoint.rows import ROWS
from alma_lightning.errors import warn
from alma_lightning.files.atomic import remove_drafts, write_text, writing
from alma_lightning.files.locks import Lock
from alma_lightning.judging.metrics import Metrics
from alma_lightning.report.page import render, render_protocol
from alma_lightning.report.validation import with_quotation

FINAL, LAST, CONFIG, METRICS, REPORT = "alma.ckpt", "last.ckpt", "config.yaml", "metrics.json", "report.html"
PROTOCOL, LABELS, VALIDATION, VALIDATION_PAGE = "protocol.html", "labels", "validation.json", "validation.html"
CONFLICTS, FEATURES = "conflicts.csv", ".features"


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = Lock(path / ".lock", f"Another run is using {path}. Wait for it, or choose another folder.")

    def claim(self) -> None:
        self._lock.acquire()
        remove_drafts(self.path)

    def release(self) -> None:
        self._lock.release()

    def set_aside(self, *names: str, keep: bool = False) -> None:
        """Move, or with `keep` copy, an earlier run's files to earlier/N, with a copy of its config."""
        if files := [self.path / name for name in names if (self.path / name).exists()]:
            shelf = next(shelf for n in count(1) if not (shelf := self.path / "earlier" / str(n)).exists())
            with writing(shelf):
                shelf.mkdir(parents=True)
                if (self.path / CONFIG).exists():
                    shutil.copy(self.path / CONFIG, shelf)
                for file in files:
                    (shutil.copy if keep else shutil.move)(file, shelf)
            warn(f"{self.path} held an earlier run's files. They are now in {shelf}.")

    def make_room(self, resumed_from: Path | None, config: str) -> None:
        """For a job that starts, or that goes on from this checkpoint."""
        if resumed_from is None:
            self.set_aside(FINAL, ROWS, LAST, METRICS, REPORT, PROTOCOL, CONFLICTS)
            self.drop_resume_points()
        else:
            source = resumed_from.resolve()
            same_job = source.parent == self.path.resolve() and source.name != FINAL
            self.set_aside(FINAL, ROWS, METRICS, REPORT, PROTOCOL, *([] if same_job else [LAST]), keep=True)
        if config:
            self._keep_config(config)

    def _keep_config(self, config: str) -> None:
        """The file there may be the user's own."""
        file = self.path / CONFIG
        safe = [config.encode(), *(copy.read_bytes() for copy in self.path.glob(f"earlier/*/{CONFIG}"))]
        if file.exists() and file.read_bytes() not in safe:
            self.set_aside(CONFIG, keep=True)
        write_text(file, config)

    def write_results(self, metrics: Metrics, config: str, purpose: str) -> None:
        write_text(self.path / METRICS, json.dumps(metrics.as_json(), indent=1, ensure_ascii=False))
        write_text(self.path / REPORT, render(metrics, config))
        write_text(self.path / PROTOCOL, self._quoting_validation(render_protocol(metrics, purpose)))

    def write_validation(self, figures: str, page: str) -> None:
        self.set_aside(VALIDATION, VALIDATION_PAGE)
        write_text(self.path / VALIDATION, figures)
        write_text(self.path / VALIDATION_PAGE, page)
        if (protocol := self.path / PROTOCOL).exists():
            write_text(protocol, self._quoting_validation(protocol.read_text("utf-8")))

    def _quoting_validation(self, protocol: str) -> str:
        if not (file := self.path / VALIDATION).exists():
            return protocol
        try:
            validation = json.loads(file.read_text("utf-8"))
            return with_quotation(protocol, validation["job"], validation["quotation"])
        except (ValueError, LookupError, TypeError, AttributeError):
            warn(f"{file} is damaged, so the protocol does not quote it. Run `alma validate` again.")
            return protocol

    def drop_slurm_copies(self) -> None:
        """Under SLURM, Lightning resumes unasked from these copies of an earlier last.ckpt."""
        for file in self.path.glob("hpc_ckpt_*.ckpt"):
            file.unlink(missing_ok=True)

    def drop_features(self) -> None:
        shutil.rmtree(self.path / FEATURES, ignore_errors=True)

    def drop_resume_points(self) -> None:
        self.drop_slurm_copies()
        (self.path / LAST).unlink(missing_ok=True)
