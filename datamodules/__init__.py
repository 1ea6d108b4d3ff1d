"""Read a source, split it, stream it."""

from .bioscan import BioscanDataModule
from .mimic import MimicDataModule
from .table import TableDataModule
from .wine import WineDataModule

__all__ = ["BioscanDataModule", "MimicDataModule", "TableDataModule", "WineDataModule"]
