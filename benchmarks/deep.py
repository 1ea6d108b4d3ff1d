"""Photos, titles and attributes of real fashion products. The defaults were tuned on seeds from 100."""

import sys
import time

import numpy as np

from benchmarks import data
from benchmarks.common import fit, spread, table, without_verdict


def photo_alone(seed, **photo):
    """The accuracy on the test rows, and whether a tuned backbone was kept."""
    with without_verdict():
        model, _ = fit(data.fashion(["photo"], photo=photo), seed, order="adaptive")
    return model.results.stages[0].accuracy, model.fitted.encoders[0].fitted.get("tuned", False)


def fine_tuning(splits=range(10), **settings):
    start = time.process_time()
    frozen, _ = np.transpose([photo_alone(seed) for seed in splits])
    tuned, kept = np.transpose([photo_alone(seed, training="finetune", **settings) for seed in splits])
    row = [*(spread(100 * own, 1) for own in (frozen, tuned, tuned - frozen)), f"{kept.sum():.0f} of {len(splits)}"]
    row.append(f"{(time.process_time() - start) / len(splits):.0f}")
    table("% right from the photo", ["frozen", "fine-tuned", "difference", "kept", "seconds"], [row])


if __name__ == "__main__":
    for part in sys.argv[1:] or ["fine_tuning"]:
        globals()[part]()
