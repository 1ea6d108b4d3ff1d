"""Users' own classes, named by a path and plain arguments so that a checkpoint can hold them without a pickle.

Only `import_classes` imports, and it is called only on what the user has written. A checkpoint's classes are looked
for among those that are imported already.
"""

import inspect
import sys
from collections.abc import Iterator, Mapping
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from alma_lightning.errors import InputError, quote, require

if TYPE_CHECKING:
    OwnClass = Any
else:
    OwnClass = str | dict | None  # in a config. Python may also give a class or a module


class Named(dict):
    """`class_path` and `init_args`. If it was made from a module, it carries that module's weights to start from."""

    weights: dict[str, Tensor] | None = None


def named(given: Any) -> Named:
    """From a path, a class, a module, or a dict with `class_path` and `init_args`."""
    if isinstance(given, Named):
        return given
    if isinstance(given, nn.Module):
        return _of_module(given)
    path, arguments = given, {}
    if isinstance(given, Mapping):
        sound = "class_path" in given and set(given) <= {"class_path", "init_args"}
        require(sound, "Name a class as module.Class, or with the keys `class_path` and `init_args`.")
        path, arguments = given["class_path"], dict(given.get("init_args") or {})
    path = path_of(path) if isinstance(path, type) else path
    require(isinstance(path, str) and "." in path, f"{quote(path)} names no class. Write it as module.Class.")
    require(is_plain(arguments), f"The arguments of {path} must be numbers, text, or lists and dicts of them.")
    return Named(class_path=path, init_args=arguments)


def path_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and is_plain(each) for key, each in value.items())
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return value is None or isinstance(value, bool | int | float | str)


def search_working_folder() -> None:
    """For imports, as under `python -m`."""
    if "" not in sys.path:
        sys.path.append("")


def import_own(name: str) -> ModuleType:
    search_working_folder()
    try:
        return import_module(name.removesuffix(".py"))
    except ModuleNotFoundError as error:
        raise InputError(f"Cannot import {quote(name)}: {error}.") from error


def import_classes(settings: Any) -> None:
    """Import the module of every `class_path` in these settings."""
    path = settings.get("class_path") if isinstance(settings, dict) else None
    if isinstance(path, str) and "<locals>" not in path and not _imported(path, nn.Module):
        import_own(path.rpartition(".")[0])
    for part in settings.values() if isinstance(settings, dict) else settings if isinstance(settings, list) else ():
        import_classes(part)


def find_class(path: str, base: type = nn.Module) -> Any:
    if found := _imported(path, base):
        return found
    module, _, name = path.rpartition(".")
    if module == "__main__":
        raise InputError(f"{name} was defined in a script. Move it to a module, and import that (`--import MODULE`).")
    require(module not in sys.modules, f"{module} has no class {quote(name)} that is a {base.__name__}.")
    raise InputError(
        f"The class {quote(path)} is not imported. Add `--import {module}`, or `import {module}` in Python."
    )


def create(description: Mapping[str, Any], **offered: Any) -> nn.Module:
    """The module. Of the `offered` arguments, it gets those that its constructor names and the user has not set."""
    kind = find_class(description["class_path"])
    signature = inspect.signature(kind)
    arguments = {name: value for name, value in offered.items() if name in signature.parameters}
    arguments |= description["init_args"]
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise InputError(f"{description['class_path']} cannot be made: {error}. Correct its `init_args`.") from None
    return kind(**arguments)


def descendants(kind: type) -> Iterator[type]:
    children: list[type] = type.__subclasses__(kind)
    for child in children:
        yield child
        yield from descendants(child)


def _imported(path: str, base: type) -> type | None:
    module, _, name = path.rpartition(".")
    found = vars(sys.modules[module]).get(name) if module in sys.modules else None
    if isinstance(found, type) and issubclass(found, base):
        # Beyond its layers, torch has modules that compile code or open connections when they are made.
        return (
            found
            if found.__module__.startswith("torch.nn.modules.") or not found.__module__.startswith("torch.")
            else None
        )
    if module != "__main__":  # defined within a function, or by `exec`
        if module.partition(".")[0] == "torch":
            return None
        return next((kind for kind in reversed(list(descendants(base))) if path_of(kind) == path), None)
    # One that was defined in a script when it was fitted may live in a module of the user's now.
    moved = {kind for kind in descendants(base) if path == f"__main__.{kind.__name__}" and not _is_installed(kind)}
    return moved.pop() if len(moved) == 1 else None


def _is_installed(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or "site-packages"
    return "site-packages" in file or "dist-packages" in file or kind.__module__.startswith("alma_lightning.")


def _plain_attributes(module: nn.Module) -> list[dict[str, Any]]:
    kept = (vars(part).items() for part in module.modules())
    return [
        {name: value for name, value in own if name != "training" and name[0] != "_" and is_plain(value)}
        for own in kept
    ]


def _of_module(module: nn.Module) -> Named:
    """Its arguments are read from the attributes of the same names, as scikit-learn reads an estimator's."""
    parameters = inspect.signature(type(module)).parameters
    kept = {name: vars(module)[name] for name in parameters if name in vars(module) and is_plain(vars(module)[name])}
    description = named({"class_path": type(module), "init_args": kept})
    try:
        twin = create(description)
        twin.load_state_dict(module.state_dict())
        alike = repr(twin) == repr(module) and _plain_attributes(twin) == _plain_attributes(module)
    except (InputError, RuntimeError):
        alike = False
    require(
        alike,
        f"ALMA cannot tell the arguments of this {type(module).__name__}. Keep each as an attribute of the same name, "
        "or pass {'class_path': the class, 'init_args': {...}}.",
    )
    description.weights = {name: tensor.detach().cpu().clone() for name, tensor in module.state_dict().items()}
    return description
