"""Scores, thresholds and guarantees, as pure tensor functions."""
