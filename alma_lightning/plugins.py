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
    defined = [each for each in vars(import_module(module)).values() if getattr(each, "__module__", "") == module]
    (found,) = (each for each in defined if isinstance(each, type) and hasattr(each, having))
    return found


def classes_in(package: str, base: type) -> list[Any]:
    """The subclasses that the package's files define."""
    modules = [import_module(f"{package}.{name}") for name in names_in(package)]
    defined = [
        each
        for module in modules
        for each in vars(module).values()
        if getattr(each, "__module__", "") == module.__name__
    ]
    return [each for each in defined if isinstance(each, type) and issubclass(each, base)]
