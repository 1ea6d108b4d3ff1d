"""Read a source, split it, stream it."""

from .bioscan import BioscanDataModule
from .demo import DemoDataModule
from .mimic import MimicDataModule
from .table import TableDataModule
from .wine import WineDataModule

__all__ = ["BioscanDataModule", "DemoDataModule", "MimicDataModule", "TableDataModule", "WineDataModule"]
