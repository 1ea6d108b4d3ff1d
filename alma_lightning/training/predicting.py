"""`predict` on a Trainer's devices and ranks."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from alma_lightning.errors import InputError, warn
from alma_lightning.inference.pieces import Piece, Pieces
from alma_lightning.training.distributed import end_at_once_on_sigterm, gathered_patiently, on_first_rank
from alma_lightning.training.trainer import mark_as_terminated, refusing_bad_settings, warn_of_an_idle_gpu

FIXED: dict[str, Any] = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "inference_mode": False,
}
FIXED |= {"fast_dev_run": False, "limit_predict_batches": None}  # either would leave cases undecided


def decide_on(settings: dict[str, Any], pieces: Pieces, undecided: Callable[[], Iterator[Piece]]) -> bool:
    """Returns whether this is the first rank, which holds the folder and is to join the pieces."""
    if str(settings["precision"]) not in ("None", "32", "32-true"):
        warn("`precision` has no effect on `predict`: a model decides in the precision in which it was calibrated.")
    settings = {**settings, **FIXED, "precision": None, "default_root_dir": pieces.folder}
    with refusing_bad_settings():
        trainer = Trainer(**settings)
    warn_of_an_idle_gpu(trainer)
    module = _Deciding(pieces, undecided)
    try:
        trainer.predict(module, return_predictions=False)
    except BaseException as exception:
        mark_as_terminated(exception)
        raise
    if module.complaint and trainer.is_global_zero:
        raise module.complaint
    return trainer.is_global_zero


class _Deciding(LightningModule):
    """A rank that meets bad input stops and waits, so that the first one can say so and none is left hanging."""

    def __init__(self, pieces: Pieces, undecided: Callable[[], Iterator[Piece]]) -> None:
        super().__init__()
        self.model, self.pieces, self.undecided = pieces.model, pieces, undecided
        self.complaint: InputError | None = None

    def on_predict_start(self) -> None:
        end_at_once_on_sigterm(self.trainer)

    def predict_dataloader(self) -> Iterator[Any]:
        on_first_rank(self.trainer, self.pieces.claim)
        return self._batches()

    def _batches(self) -> Iterator[Callable[[], None]]:
        """Each is a call, since Lightning would copy a piece's cells in search of tensors."""
        try:
            for piece in self.undecided():
                if self.complaint:
                    return
                yield partial(self.pieces.decide, piece)
        except InputError as error:
            self.complaint = self.complaint or error

    def predict_step(self, decide: Callable[[], None]) -> None:
        try:
            decide()
        except InputError as error:
            self.complaint = self.complaint or error

    def on_predict_end(self) -> None:
        complaints, kept = zip(*gathered_patiently((self.complaint, self.pieces.kept)), strict=True)
        self.complaint, self.pieces.kept = next(filter(None, complaints), None), sum(kept)
