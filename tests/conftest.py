import gc
import os
import signal

import pytest
import torch
from hypothesis import settings
from lightning.pytorch import seed_everything

from alma_lightning import AlmaWarning, Cascade
from tests.support import fit, source, specimens

settings.register_profile("alma", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("alma")
os.environ["OMP_NUM_THREADS"] = "1"  # the tests run side by side
torch.set_num_threads(1)
WITH_A_VERDICT = {"tests", "cli", "defaults", "flowchart", "references", "report"}
WITH_A_VERDICT |= {
    "test_adaptive.py",
    "test_own_policy.py",
    "test_requests.py",
    "test_together.py",
    "test_within_orders.py",
}


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all that the libraries have imported


@pytest.fixture(autouse=True)
def apart(tmp_path, monkeypatch):
    """Each test has its own working folder and its own seed."""
    monkeypatch.chdir(tmp_path)
    seed_everything(0, verbose=False)
    yield
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)


@pytest.fixture(autouse=True)
def few_pictures(request, monkeypatch):
    """Saving a report's figures takes a sixth of a small job, so only the tests of pages and the docs do that."""
    if request.path.parent.name != "report" and request.path.name != "test_docs.py":
        monkeypatch.setattr("alma_lightning.report.page.embedded", lambda figure: "data:,")


@pytest.fixture(autouse=True)
def few_verdicts(request, monkeypatch):
    """The baselines take a third of a small job, and most tests are about what comes before or after them."""
    if WITH_A_VERDICT.isdisjoint([request.path.name, request.path.parent.name]):
        monkeypatch.setattr("alma_lightning.training.testing.savings", lambda *_: None)


@pytest.fixture
def real():
    """The real data sets."""
    if "ALMA_DATA" not in os.environ:
        pytest.skip("ALMA_DATA does not name the folder of real data")
    from benchmarks import data

    return data


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """The folder of one finished job on generated specimens. Tests only read it."""
    folder = tmp_path_factory.mktemp("run")
    # Expected here, since the test that first asks for the job may be one that turns warnings into errors.
    with pytest.warns(AlmaWarning, match='The label "NA" counts as a class'):
        fit(source(specimens(), folder), folder)
    return folder


@pytest.fixture
def model(run):
    return Cascade.load_from_checkpoint(run / "alma.ckpt")
