"""From held-out rows to a calibrated model: the search for a policy, and then its thresholds."""
