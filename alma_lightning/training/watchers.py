"""Lightning's EarlyStopping, ModelCheckpoint and WeightAveraging, within a job that holds many trainings."""

from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from torch import nn

from alma_lightning import upstream
from alma_lightning.training.folder import FINAL, LAST

_OF_AN_EPOCH = ("limit_train_batches", "limit_val_batches", "val_check_interval", "reload_dataloaders_every_n_epochs")


class Watchers:
    """Lightning calls them. The job starts them afresh for each training."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._stoppers = trainer, trainer.early_stopping_callbacks
        self._fresh = [stopper.state_dict() for stopper in self._stoppers]
        for stopper in self._stoppers:
            upstream.check_after_validation(stopper)
        self.averagers = [
            callback for callback in upstream.callbacks_of(trainer) if isinstance(callback, WeightAveraging)
        ]
        self._settings = {name: getattr(trainer, name) for name in _OF_AN_EPOCH}
        self._savers = [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, ModelCheckpoint)]
        for saver in filter(_unasked, self._savers):
            saver.save_top_k = 0  # the job keeps its own last.ckpt

    def begin(self) -> None:
        for stopper, state in zip(self._stoppers, self._fresh, strict=True):
            stopper.load_state_dict(state)
        self.restart_averages()

    def restart_averages(self) -> None:
        """From the weights as they are."""
        for averager in self.averagers:
            averager.setup(self._trainer, self._trainer.lightning_module, "fit")

    def take_averages(self, trained: nn.Module) -> None:
        """For these weights alone. An average would round the whole numbers of a part that is finished."""
        module, changed = self._trainer.lightning_module, set(map(id, trained.state_dict(keep_vars=True).values()))
        for averager in self.averagers:
            others = [tensor for tensor in module.state_dict(keep_vars=True).values() if id(tensor) not in changed]
            kept = [tensor.detach().clone() for tensor in others]
            averager.on_train_end(self._trainer, module)
            for tensor, before in zip(others, kept, strict=True):
                tensor.data.copy_(before)

    def before_epoch(self, batches: int | None, validation_batches: int | None) -> None:
        """The user's settings are for all trainings, and must leave even a short one a step and a check."""
        settings = self._settings | {"reload_dataloaders_every_n_epochs": 1}
        for name, count in (("limit_train_batches", batches), ("limit_val_batches", validation_batches)):
            if isinstance(share := settings[name], float) and count and 0 < share * count < 1:
                settings[name] = 1
        if validation_batches == 0:
            settings["limit_val_batches"] = 0
        if isinstance(interval := settings["val_check_interval"], int) and batches:
            limit = settings["limit_train_batches"]
            settings["val_check_interval"] = min(
                interval, batches, limit if isinstance(limit, int) else int(limit * batches)
            )
        vars(self._trainer).update(settings)

    def take_request_to_stop(self) -> bool:
        """EarlyStopping ends the training of the moment. Left alone, it would end the job before its calibration."""
        if is_wanted := any(stopper.stopping_reason.value for stopper in self._stoppers):
            self._trainer.should_stop = False
        return is_wanted

    def offer(self, final: Path) -> list[Path]:
        """Every training has kept its best weights, so the finished model is the best. Returns where to copy it."""
        for saver in self._savers:
            folder = Path(str(saver.dirpath))  # it has saved nothing if no training took a step
            saver.best_model_path = saver.best_model_path or str(folder / FINAL if saver.save_top_k else final)
            saver.last_model_path = saver.last_model_path or str(folder / LAST) * bool(saver.save_last)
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
        vars(self._trainer).update(self._settings)


def _unasked(saver: ModelCheckpoint) -> bool:
    """The one that the Trainer adds by itself."""
    settings = (saver.dirpath, saver.filename, saver.monitor, saver.save_last, saver.save_top_k)
    return settings == (None, None, None, None, 1) and saver.state_key == ModelCheckpoint().state_key
