"""Two ranks, started as SLURM starts them. `benchmarks/signals.py` sends many more signals."""

import pytest

from benchmarks.signals import survives


@pytest.mark.slow
def test_two_ranks_survive_each_signal():
    assert survives("listed", 2, 3) >= 3
