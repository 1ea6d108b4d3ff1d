"""Raw cells to features. Each kind of modality is one file in `kinds/`, and nothing else knows one from another."""

from alma_lightning.modalities.encoder import Encoder
from alma_lightning.modality import Modality

__all__ = ["Encoder", "Modality"]
