"""How the folder `killed-job` was made with release 1.2.0, from generated data. Never run it again."""

from contextlib import chdir, suppress
from pathlib import Path

from lightning.pytorch import Callback

from alma_lightning.training import job as jobs
from tests.support import MODALITIES, alma, config, specimens

HERE = Path(__file__).parent.absolute() / "killed-job"


class Kill(Callback):
    """In the second round, while an encoder learns."""

    def on_before_optimizer_step(self, trainer, model, optimizer):
        if len(model.record.history["rounds"]) == 1 and model.learner.progress["epoch"] == 1:
            raise SystemExit


if __name__ == "__main__":
    HERE.mkdir()
    with chdir(HERE):
        modalities = [MODALITIES[0] | {"encoder": "tests.own_parts.Residual", "epochs": 3}, *MODALITIES[1:]]
        job = config(
            specimens(300), None, {"rounds": 1, "labels_per_round": 20}, initial_labels=40, modalities=modalities
        )
        jobs.SAVE_EVERY = 0
        with suppress(SystemExit):
            alma("fit", "--config", job, "--trainer.callbacks", "__main__.Kill")
        saved = Path("out/config.yaml")
        saved.write_text(saved.read_text().replace(f"{Path.cwd()}/", ""))
        Path("out/.lock").unlink(missing_ok=True)
