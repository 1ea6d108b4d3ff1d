"""Bad input as one line, however deeply the config parser has wrapped it."""

import argparse
import re

from alma_lightning.errors import InputError

_SCAFFOLDING = re.compile(r"Parser key|Does not validate|Subtypes:|Errors:|Problem with given|Expected a path but|$")


def one_line(error: BaseException) -> str:
    """Anything that is not bad input is a fault of ours, and keeps its traceback."""
    link: BaseException | None = error
    while link and not isinstance(link, InputError):
        link = link.__cause__ or link.__context__
    if link:
        return " ".join(str(link).split())
    if not isinstance(error, argparse.ArgumentError):
        raise error
    keys, lines = [], [line.strip(" -") for line in str(error).splitlines()]
    while len(lines) > 1 and _SCAFFOLDING.match(lines[0]):
        keys += re.findall(r'^Parser key "(.*?)"', lines.pop(0))
    cause = lines[0] if len(lines) < len(str(error).splitlines()) else " ".join(str(error).split())
    cause = re.sub(r"<class '(?:.*?\.)?(\w+)'>|typing\.Literal", lambda found: found[1] or "choice of ", cause)
    where = f"In the setting {'.'.join(keys)}: " if keys else ""
    return f"{where}{cause[:400].rstrip('.')}. Correct the config or the option; --help lists the settings."
