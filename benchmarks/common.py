"""Fitting quietly, timing, and averaging."""

import logging
import subprocess
import sys
import time
import warnings
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
from lightning.pytorch import Trainer, seed_everything

from alma_lightning import ALMAController, Cascade
from alma_lightning.cases import Split
from alma_lightning.policy.cohort import Cohort
from alma_lightning.policy.walking import walk

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
warnings.simplefilter("ignore")
TRAINER = {"logger": False, "enable_progress_bar": False, "max_epochs": -1, "accelerator": "cpu"}

# The simplest cascade, for a question that is about something else.
PLAIN = {"order": "listed", "guarantee": "cascade", "min_probability": 0, "alpha_new": None}


def fit(data, seed, controller=None, **model):
    if data.cross is None:
        data.cross = False
    return fit_as_given(data, seed, controller, **PLAIN | model)


def fit_as_given(data, seed, controller=None, **model):
    """A whole job, less the drawing of its report. Returns the cascade and its features."""
    seed_everything(seed, verbose=False)
    cascade, controller = Cascade(**model), controller or ALMAController()
    with TemporaryDirectory() as folder, patch("alma_lightning.training.folder.Folder.write_results"):
        Trainer(callbacks=[controller], default_root_dir=folder, **TRAINER).fit(cascade, datamodule=data)
    return cascade, controller.job.store


def fitted(data, seed, **model):
    with without_verdict():
        return fit_as_given(data, seed, **model)


def without_verdict():
    """Within it, a fit spends no time on its baselines."""
    return patch("alma_lightning.training.testing.savings", return_value=None)


def on_test(model, store, **terms):
    """The test rows' outcome, and their labels, under other terms."""
    fitted = (model.recalibrate(**terms) if terms else model).fitted
    routes = routes_of(fitted, store.complete_rows(Split.TEST))
    return fitted.calibrated.guarantee.outcome(routes, fitted.calibrated.thresholds), routes.labels


def routes_of(model, rows):
    return walk(Cohort.of(model.predictor, rows), model.calibrated.policy, model.calibrated.guarantee)


def race(repeats=3, **runners):
    """The best time of each, in turns, so that a busy moment hits all alike."""
    times = {name: [] for name in runners}
    for _ in range(repeats):
        for name, run in runners.items():
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    return {name: min(taken) for name, taken in times.items()}


def measured(*arguments):
    """Seconds, peak GiB and output of a Python child process."""
    # Through a small process in between: a child's peak starts from that of the process it was forked from.
    watch = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True); print(r.getrusage(-1)[2])"
    start = time.perf_counter()
    command = [sys.executable, "-c", watch, sys.executable, *map(str, arguments)]
    *lines, peak = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    return time.perf_counter() - start, int(peak) / 2**20, "\n".join(lines)


def spread(values, digits=3):
    """A mean with its standard error."""
    values = np.asarray(values, float)
    digits = max(digits - 2, 0) if np.abs(values).mean() >= 100 else digits
    if len(values) == 1:
        return f"{values[0]:.{digits}f}"
    return f"{values.mean():.{digits}f} ± {values.std(ddof=1) / len(values) ** 0.5:.{digits}f}"


def means(found, digits=3):
    """`found` has each seed's figures."""
    return {name: spread([figures[name] for figures in found], digits) for name in found[0]}


def by_run(title, found, digits=3):
    """A row for each run. `found` has, for each seed, each run's figures."""
    return [{title: run} | means([runs[run] for runs in found], digits) for run in found[0]]
