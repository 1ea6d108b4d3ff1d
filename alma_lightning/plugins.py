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
    defined = [member for member in vars(import_module(module)).values() if getattr(member, "__module__", "") == module]
    (found,) = (member for member in defined if isinstance(member, type) and hasattr(member, having))
    return found


def classes_in(package: str, base: type) -> list[Any]:
    """The subclasses that the package's files define."""
    modules = [import_module(f"{package}.{name}") for name in names_in(package)]
    defined = [
        member
        for module in modules
        for member in vars(module).values()
        if getattr(member, "__module__", "") == module.__name__
    ]
    return [member for member in defined if isinstance(member, type) and issubclass(member, base)]
