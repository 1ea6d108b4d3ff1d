"""What the tests of a model in use share."""

import shutil

import pandas as pd

from alma_lightning import Cascade
from tests.defaults.clinic import patients
from tests.support import succeeds


def visits(rows, seed=0):
    return patients(rows, seed, prevalence=0.3)


def drifted(rows, seed=1):
    """The screen reads too low, so the sick look well."""
    table = visits(rows, seed)
    return table.assign(marker=table.marker - 2.5)


def copied(checkpoint):
    shutil.copy(checkpoint.with_suffix(".rows"), "alma.rows")
    return shutil.copy(checkpoint, "alma.ckpt")


def predicted(checkpoint, table, output="decisions.csv"):
    table.to_csv("cases.csv", index=False)
    succeeds("predict", "--ckpt_path", checkpoint, "--input", "cases.csv", "--output", output, "--read_all", "false")
    return pd.read_csv(output, keep_default_na=False)


def followed_up(table, decisions):
    """With the outcomes of the audits and the referrals alone."""
    is_due = (decisions.audit == "yes") | (decisions.decision == "abstain")
    return table.assign(status=table.status.where(is_due.to_numpy(), ""))


def update(checkpoint, output, *more, cases="later.csv"):
    return "update", "--ckpt_path", checkpoint, "--input", cases, "--output", output, *more


def track_of(model):
    model = model if isinstance(model, Cascade) else Cascade.load_from_checkpoint(model)
    return model.fitted.held_out.track


def shifts_of(cascade):
    return track_of(cascade).shifts(cascade.fitted.calibrated.guarantee)
