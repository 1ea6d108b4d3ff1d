"""Kinds, guarantees, estimators and policies are found in their folders, so that a new one takes one file."""

import pkgutil
from functools import cache
from importlib import import_module
from typing import Any


def names_in(package: str) -> list[str]:
    return [module.name for module in pkgutil.iter_modules(import_module(package).__path__) if module.name != "base"]


@cache
def class_in(module: str, having: str) -> Any:
    """The one class that the module defines with this attribute."""
    (found,) = (kind for kind in _defined_in(module) if hasattr(kind, having))
    return found


def classes_in(package: str, base: type) -> list[Any]:
    """The subclasses that the package's files define."""
    return [kind for name in names_in(package) for kind in _defined_in(f"{package}.{name}") if issubclass(kind, base)]


def _defined_in(module: str) -> list[type]:
    members = vars(import_module(module)).values()
    return [member for member in members if isinstance(member, type) and member.__module__ == module]
