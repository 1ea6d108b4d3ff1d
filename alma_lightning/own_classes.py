"""Users' own classes, named by a path and plain arguments so that a checkpoint can hold them without a pickle.

Only `import_classes` imports, and it is called only on what the user has written. A checkpoint's classes are looked
for among those that are imported already, and `require_harmless_call` says which of them it may call.
"""

import copy
import inspect
import json
import re
import sys
from collections.abc import Iterator, Mapping
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from torch import Tensor, nn

from alma_lightning.errors import InputError, quote, require, require_trust

if TYPE_CHECKING:
    OwnClass = Any
else:
    OwnClass = str | dict | None  # in a config. Python may also give a class or a module

PASSED = "passed"  # a key of a description: its arguments are not known, so the user passes the module on loading
FROZEN = "frozen"  # another: the names of the parameters that do not learn
_VOUCHED_FOR: set[str] = set()  # the classes and the arguments that the user's own config or program has named


class Named(dict):
    """`class_path` and `init_args`. If it was made from a module, it carries that module's weights to start from."""

    weights: dict[str, Tensor] | None = None
    instance: nn.Module | None = None  # the module itself, if it is PASSED


def named(given: Any) -> Named:
    """From a path, a class, a module, or a dict with `class_path` and `init_args`."""
    if isinstance(given, Named):
        return given
    if isinstance(given, nn.Module):
        return _of_module(given)
    path, arguments, frozen = given, {}, {}
    if isinstance(given, Mapping):
        if given.get(PASSED):
            return Named(given)
        sound = "class_path" in given and set(given) <= {"class_path", "init_args", FROZEN}
        require(sound, "Name a class as module.Class, or with the keys `class_path` and `init_args`.")
        path, arguments = given["class_path"], dict(given.get("init_args") or {})
        frozen = {FROZEN: list(given[FROZEN])} if FROZEN in given else {}
    path = path_of(path) if isinstance(path, type) else path
    require(isinstance(path, str) and "." in path, f"{quote(path)} names no class. Write it as module.Class.")
    require(is_plain(arguments), f"The arguments of {path} must be numbers, text, or lists and dicts of them.")
    return Named(class_path=path, init_args=arguments, **frozen)


def path_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and is_plain(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return value is None or isinstance(value, bool | int | float | str)


def search_working_folder() -> None:
    """For imports, as under `python -m`. In full too, since a config is parsed from its own folder."""
    sys.path += [folder for folder in ("", str(Path.cwd())) if folder not in sys.path]


def import_own(name: str) -> ModuleType:
    search_working_folder()
    try:
        return import_module(name.removesuffix(".py"))
    except ModuleNotFoundError as error:
        raise InputError(f"Cannot import {quote(name)}: {error}.") from error


def import_classes(settings: Any, base: type = nn.Module) -> None:
    """Import the module of every `class_path` in these settings, which the user has written."""
    if isinstance(settings, list):
        for part in settings:
            import_classes(part)
    elif isinstance(settings, dict):
        path = settings.get("class_path")
        if isinstance(path, str) and "<locals>" not in path and not _imported(path, base):
            import_own(path.rpartition(".")[0])
        if isinstance(path, str) and (kind := _imported(path, base)):
            vouch_for(kind, settings.get("init_args") or {})
        import_classes(list(settings.values()))


def vouch_for(kind: type, arguments: Mapping[str, Any]) -> None:
    """The user makes this call anyway, so a checkpoint may make it too."""
    _VOUCHED_FOR.add(_call(kind, arguments))
    _VOUCHED_FOR.update(_call(kind, {name: value}) for name, value in arguments.items() if _texts_in(value))


def require_harmless_call(kind: Any, arguments: Mapping[str, Any], written_for_alma: bool = False) -> None:
    """A checkpoint may make torch's layers and the user's own classes. Text could name a file, so a class of the
    user's gets only the text that it offers as a default or a `Literal`.
    """
    if _call(kind, arguments) in _VOUCHED_FOR or kind.__module__.startswith("torch.nn.modules."):
        return
    require_trust(written_for_alma or not _is_installed(kind), f"the library class {path_of(kind)}")
    parameters = inspect.signature(getattr(kind, "Options", kind).__init__).parameters
    for name, value in arguments.items():
        offered = _texts_offered(parameters[name]) if name in parameters else set()
        harmless = _texts_in(value) <= offered or _call(kind, {name: value}) in _VOUCHED_FOR
        require_trust(harmless, f"the text {quote(value)} for `{name}` of {path_of(kind)}")


def find_class(path: str, base: type = nn.Module) -> Any:
    if found := _imported(path, base):
        return found
    module, _, name = path.rpartition(".")
    if module == "__main__":
        raise InputError(f"{name} was defined in a script. Move it to a module, and import that (`--import MODULE`).")
    require(module not in sys.modules, f"{module} has no class {quote(name)} that is a {base.__name__}.")
    remedy = f"Add `--import {module}`, or `import {module}` in Python."
    raise InputError(f"The class {quote(path)} is not imported. {remedy}")


def create(description: Mapping[str, Any], **offered: Any) -> nn.Module:
    """The module. Of the `offered` arguments, it gets those that its constructor names and the user has not set."""
    if description.get(PASSED):
        instance = getattr(description, "instance", None)
        require(instance is not None, f"ALMA cannot make {description['class_path']} again. Pass its class instead.")
        return copy.deepcopy(cast(nn.Module, instance))
    kind = find_class(description["class_path"])
    signature = inspect.signature(kind)
    arguments = {name: value for name, value in offered.items() if name in signature.parameters}
    arguments |= description["init_args"]
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise InputError(f"{description['class_path']} cannot be made: {error}. Correct its `init_args`.") from None
    module = kind(**arguments)
    for name in description.get(FROZEN, ()):
        module.get_parameter(name).requires_grad_(False)
    return module


def descendants(kind: type) -> Iterator[type]:
    children: list[type] = type.__subclasses__(kind)
    for child in children:
        yield child
        yield from descendants(child)


def _call(kind: type, arguments: Mapping[str, Any]) -> str:
    return json.dumps([path_of(kind), arguments], sort_keys=True, default=repr)


def _texts_in(value: Any) -> set[str]:
    return set(re.findall(r'"((?:[^"\\]|\\.)*)"', json.dumps(value, default=repr, ensure_ascii=False)))


def _texts_offered(parameter: inspect.Parameter) -> set[str]:
    choices = "".join(re.findall(r"Literal\[(.*?)\]", str(parameter.annotation)))  # which may itself be a string
    default = parameter.default if is_plain(parameter.default) else None
    return _texts_in(default) | set(re.findall(r"""["']([^"']*)["']""", choices))


def _imported(path: str, base: type) -> type | None:
    module, _, name = path.rpartition(".")
    found = vars(sys.modules[module]).get(name) if module in sys.modules else None
    if isinstance(found, type) and issubclass(found, base):
        return found
    if module != "__main__":  # defined within a function, or by `exec`
        return next((kind for kind in reversed(list(descendants(base))) if path_of(kind) == path), None)
    # One that was defined in a script when it was fitted may live in a module of the user's now.
    moved = {kind for kind in descendants(base) if kind.__name__ == name and not _is_installed(kind)}
    return moved.pop() if len(moved) == 1 else None


def _is_installed(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    return "site-packages" in file or "dist-packages" in file or kind.__module__.startswith("alma_lightning.")


def _beside_the_weights(module: nn.Module) -> list[Any]:
    """What a user may have set on it: attributes and hooks."""
    found: list[Any] = [repr(module)]
    for path, part in module.named_modules():
        for name, value in sorted(vars(part).items()):
            if isinstance(value, Tensor | np.ndarray):
                found.append((path, name, value.tolist()))
            elif name.endswith("_hooks") and isinstance(value, dict):
                found.append((path, name, len(value)))
            elif name != "training" and name[0] != "_" and is_plain(value):
                found.append((path, name, value))
    return found


def _of_module(module: nn.Module) -> Named:
    """Its arguments are read from the attributes of the same names, as scikit-learn reads an estimator's."""
    is_lazy = any(map(nn.parameter.is_lazy, module.parameters()))
    require(not is_lazy, f"{type(module).__name__} has lazy layers. Run one batch through it first.")
    parameters = inspect.signature(type(module)).parameters
    kept = {name: vars(module)[name] for name in parameters if name in vars(module) and is_plain(vars(module)[name])}
    description = named({"class_path": type(module), "init_args": kept})
    try:
        twin = create(description)
        twin.load_state_dict(module.state_dict())
        alike = _beside_the_weights(twin) == _beside_the_weights(module)
    except (InputError, RuntimeError, TypeError, ValueError):
        alike = False
    if not alike:
        description = Named(class_path=path_of(type(module)), init_args={}, passed=True)
        description.instance = module
    elif frozen := [name for name, parameter in module.named_parameters() if not parameter.requires_grad]:
        description[FROZEN] = frozen
    description.weights = {name: tensor.detach().cpu().clone() for name, tensor in module.state_dict().items()}
    return description
