from contextlib import chdir

import pytest

from tests.scale.trays import SMALL, photo_job
from tests.support import succeeds


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """The folder of a finished job on photos and a lab test, with its cases. Tests only read it."""
    with chdir(folder := tmp_path_factory.mktemp("photos")):
        succeeds("fit", "--config", photo_job())
    return folder


@pytest.fixture
def small_shards(monkeypatch):
    for name, value in SMALL.items():
        monkeypatch.setattr(name, value)
