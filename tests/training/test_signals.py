"""Two ranks, started as SLURM starts them."""

import pytest

from tests.training.interrupting import survives


@pytest.mark.slow
def test_two_ranks_survive_each_signal():
    assert survives("listed", 2, 3) >= 3
