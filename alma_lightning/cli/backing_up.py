"""backup, which copies a service's log while it runs."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from jsonargparse import ArgumentParser

from alma_lightning.cli.options import parser_settings, require_new
from alma_lightning.files.atomic import OWNER_ONLY, replacing
from alma_lightning.files.log import Log, files_of
from alma_lightning.files.opening import require_file


def backup(arguments: list[str]) -> None:
    parser = ArgumentParser(**parser_settings("backup"))
    parser.add_argument("--log", type=Path, required=True, help="The log.sqlite that `serve` writes.")
    parser.add_argument("--output", type=Path, required=True, help="A new file.")
    given = parser.parse_args(arguments)
    require_file(given.log)
    require_new(given.output)
    with closing(Log(given.log)) as log, replacing(given.output, OWNER_ONLY) as draft:
        try:
            log.copy_to(draft)
        except sqlite3.Error as error:
            raise OSError(str(error)) from error
        for photo in files_of(given.log).glob("*/[!.]*"):  # after the log, so that none that it names is missing
            if not (copy := files_of(given.output) / photo.parent.name / photo.name).exists():
                files_of(given.output).mkdir(0o700, exist_ok=True)
                with replacing(copy, OWNER_ONLY) as copied:
                    shutil.copyfile(photo, copied)
    print(f"The copy is {given.output}.")
