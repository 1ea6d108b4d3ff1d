from contextlib import chdir

import pytest

from tests.defaults.clinic import default_job
from tests.support import succeeds
from tests.updating.use import visits


@pytest.fixture(scope="session")
def audited(tmp_path_factory):
    """The checkpoint of a default job that audits a fifth of its answers. Tests only read it."""
    with chdir(folder := tmp_path_factory.mktemp("audited")):
        succeeds("fit", "--config", default_job(visits(900), {"audit": 0.2}))
    return folder / "out" / "alma.ckpt"
