from pathlib import Path

import pytest

from tests.defaults.clinic import default_job, patients
from tests.support import succeeds


@pytest.fixture(scope="session")
def clinic(tmp_path_factory):
    """The folder of one default fit, on a table that only its owner can read, and what the fit printed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("clinic"))
        job = default_job(patients(4000))
        Path("specimens.csv").chmod(0o600)
        (folder / "said.txt").write_text(succeeds("fit", "--config", job).out)
    return folder
