"""What ALMA says when the input, not the program, is at fault."""

import difflib
import io
import sys
import warnings
from collections.abc import Collection, Iterable
from importlib import import_module
from typing import Any


class InputError(ValueError):
    """Bad input. The message is one line with the cause and the remedy."""


class Untrusted(InputError):
    """A checkpoint holds more than is known to be harmless."""


class AlmaWarning(UserWarning):
    """Something that the user should know, though the work goes on."""


def warn(message: str) -> None:
    warnings.warn(message, AlmaWarning, stacklevel=2)


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def require_trust(harmless: object, content: str) -> None:
    if not harmless:
        remedy = "If you trust whoever made it, add --trust (in Python, `trust=True`)."
        raise Untrusted(f"The checkpoint holds {plain(content)[:200]}, which could run code or touch files. {remedy}")


def require_positive(**settings: float | None) -> None:
    for name, value in settings.items():
        require(value is None or value > 0, f"{name} must be above 0, not {value}.")


def require_choice(setting: str, value: str, choices: Collection[str]) -> None:
    require(value in choices, f"{setting} must be one of {', '.join(choices)}, not {quote(value)}.")


def require_extra(module: str, extra: str) -> Any:
    """Import a dependency that is not installed by default."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(f'This needs {module}. In ALMA\'s folder, run: pip install ".[{extra}]"') from error


def tolerate_any_letter() -> None:
    """Redirected output on Windows has a code page. A letter that it lacks must not end a job that is done."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in ("strict", "surrogateescape"):
        sys.stdout.reconfigure(errors="backslashreplace")


def plain(value: object) -> str:
    """A user's text on one line, and free of terminal codes."""
    return "".join(letter if letter.isprintable() else " " for letter in str(value))


def quote(value: object) -> str:
    shown = plain(value)
    return f'"{shown}"' if len(shown) <= 60 else f'"{shown[:57]}..."'


def suggest(name: str, known: Iterable[str], likeness: float = 0.6) -> str:
    spellings = {candidate.casefold(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.casefold(), spellings, n=1, cutoff=likeness)
    return f" Did you mean {quote(spellings[nearest[0]])}?" if nearest else ""


def some(values: Iterable[object], most: int = 5) -> str:
    values = list(values)
    rest = f" and {len(values) - most:,} more" if len(values) > most else ""
    return ", ".join(map(quote, values[:most])) + rest
