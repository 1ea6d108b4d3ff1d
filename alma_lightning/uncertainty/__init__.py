"""Splits of uncertainty into an aleatoric and an epistemic part, as pure tensor functions."""

from alma_lightning.uncertainty.credal import credal
from alma_lightning.uncertainty.measures import Measure, Uncertainty, entropy, variance

MEASURES: dict[str, Measure] = {"entropy": entropy, "variance": variance, "credal": credal}

__all__ = ["MEASURES", "Measure", "Uncertainty", "credal", "entropy", "variance"]
