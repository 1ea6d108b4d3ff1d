"""One file for each kind of modality. The file's name is the kind, and the file defines one Encoder."""

import pkgutil
from functools import cache
from importlib import import_module

from alma_lightning.modalities.encoder import Encoder


@cache
def known_kinds() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__)]


def encoder_class(kind: str) -> type[Encoder]:
    module = import_module(f"{__name__}.{kind}")
    defined_there = [value for value in vars(module).values() if getattr(value, "__module__", "") == module.__name__]
    (found,) = (value for value in defined_there if isinstance(value, type) and issubclass(value, Encoder))
    return found
