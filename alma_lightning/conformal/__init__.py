"""Scores, thresholds and routes, as pure tensor functions."""
