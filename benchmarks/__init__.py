"""Each module prints ALMA beside its peers, from one run. `python -m benchmarks` runs them all."""
