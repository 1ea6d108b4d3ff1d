"""Raw cells to tensors. What an encoder has fitted is plain data, and goes in the checkpoint."""

from importlib import import_module

from alma_lightning.modalities.base import Encoder, Modality

__all__ = ["Encoder", "Modality", "encoder_class"]

_ENCODERS = {"table": "TableEncoder", "geo": "GeoEncoder", "dna": "DnaEncoder", "image": "ImageEncoder"}


def encoder_class(modality: Modality) -> type[Encoder]:
    """Imported on demand, so that a job without images never pays for timm."""
    return getattr(import_module(f"{__name__}.{modality.kind}"), _ENCODERS[modality.kind])
