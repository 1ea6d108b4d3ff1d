"""Lightning's EarlyStopping and ModelCheckpoint, within a job that holds many trainings."""

from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from alma_lightning import upstream


class Watchers:
    """EarlyStopping ends the training of the moment, and starts afresh with the next. Left in the Trainer, it would
    end the whole job before its calibration.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._stoppers: list[Any] = upstream.drop_callbacks(trainer, lambda each: isinstance(each, EarlyStopping))
        self._fresh = self.state()
        # Each training checks its own validation rows. Lightning's loop is for the finished model.
        self._validation_limit, trainer.limit_val_batches = trainer.limit_val_batches, 0
        self._savers = [each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint)]
        for saver in filter(_unasked, self._savers):
            saver.save_top_k = 0  # the job keeps its own last.ckpt

    def state(self) -> list[dict[str, Any]]:
        return [stopper.state_dict() for stopper in self._stoppers]

    def begin(self, state: list[dict[str, Any]] | None) -> None:
        for stopper, own in zip(self._stoppers, state or self._fresh, strict=False):
            stopper.load_state_dict(own)

    def want_to_stop(self, logged: dict[str, float]) -> bool:
        trainer = self._trainer
        for stopper in self._stoppers:
            if stopper.monitor != "val_loss" or "val_loss" in logged:
                stopper.setup(trainer, trainer.lightning_module, "fit")
                stopper.on_train_epoch_end(trainer, trainer.lightning_module)
                stopper.on_validation_end(trainer, trainer.lightning_module)
        wanted, trainer.should_stop = trainer.should_stop, False
        return wanted

    def offer(self, final: Path) -> list[Path]:
        """Every training has kept its best weights, so the finished model is the best. Returns where to copy it."""
        for saver in self._savers:
            saver.best_model_path = saver.best_model_path or str(final)
        kept = [path for saver in self._savers for path in (saver.best_model_path, saver.last_model_path)]
        paths = {Path(path) for path in kept if path}
        return sorted(paths - {final})

    def forget_foreign_files(self, states: dict[str, Any]) -> None:
        """A saver overwrites and removes the files that its state names, so they must lie in its own folder."""
        for saver in self._savers:
            state = states.pop(saver.state_key, None)
            if not state:
                continue
            files = [state.get(f"{which}_model_path") for which in ("best", "kth_best", "last")]
            files += state.get("best_k_models", {})
            if all(Path(file).resolve().is_relative_to(Path(str(saver.dirpath)).resolve()) for file in files if file):
                states[saver.state_key] = state

    def release(self) -> None:
        upstream.callbacks_of(self._trainer).extend(self._stoppers)
        self._stoppers, self._trainer.limit_val_batches = [], self._validation_limit


def _unasked(saver: ModelCheckpoint) -> bool:
    """The one that the Trainer adds by itself."""
    settings = (saver.dirpath, saver.filename, saver.monitor, saver.save_last, saver.save_top_k)
    return settings == (None, None, None, None, 1) and saver.state_key == ModelCheckpoint().state_key
