"""What the commands' parsers share."""

import re
from importlib.resources import files
from itertools import pairwise
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser, Namespace
from jsonargparse.typing import Path as ConfigPath

from alma_lightning.cli import COMMANDS
from alma_lightning.errors import InputError, quote, require, suggest
from alma_lightning.own_classes import import_own


def parser_settings(command: str) -> dict[str, Any]:
    return {"prog": f"alma {command}", "description": COMMANDS[command][1], "exit_on_error": False}


def add_import_option(parser: ArgumentParser) -> None:
    purpose = "A module to import first, for a class of your own. Repeat it for several."
    parser.add_argument("--import", metavar="MODULE", help=purpose)


def add_trust_option(parser: ArgumentParser) -> None:
    parser.add_argument("--trust", action="store_true", help="Open the checkpoint even if it could run code.")


def checkpoint_parser(command: str, output: str = "") -> ArgumentParser:
    parser = ArgumentParser(**parser_settings(command))
    parser.add_argument("--ckpt_path", type=Path, required=True, help="The alma.ckpt that `fit` wrote.")
    if output:
        parser.add_argument("--output", type=Path, required=True, help=output)
    add_import_option(parser)
    add_trust_option(parser)
    return parser


def add_device_option(parser: ArgumentParser) -> None:
    purpose = "Where encoders, estimators and the search of references run: cpu, gpu, or one such as cuda:1."
    parser.add_argument("--device", type=str, default="cpu", help=purpose)


def add_file_options(parser: ArgumentParser) -> None:
    reads = "Reads under the cases' ids; or --fasta.MODALITY FILE for each marker."
    parser.add_argument("--fasta", type=str | dict[str, str] | None, help=reads)
    parser.add_argument("--sheet", type=str | None, help="The sheet of a workbook, or the table of a database.")
    parser.add_argument("--charset", type=str | None, help="Of a text file that is not UTF-8, such as cp1252.")


def add_results_options(parser: ArgumentParser, purpose: str) -> None:
    parser.add_argument("--results", type=Path | None, help=purpose)
    parser.add_argument("--results_sheet", type=str | None, help="Their sheet in a workbook, or table in a database.")
    parser.add_argument("--timezone", type=str | None, help="Of the times that name none, such as Europe/Berlin.")


def require_new(file: Path) -> None:
    require(not file.exists(), f"{file} exists already. Name a new file.")


def require_new_checkpoint(file: Path) -> None:
    """With and without its ending, a name leads to the same file of rows."""
    require_new(file)
    twin = file.with_name(file.name.removesuffix(".ckpt") if file.suffix == ".ckpt" else f"{file.name}.ckpt")
    require(not twin.is_file(), f"The rows of {file} would replace those of {twin}. Choose another name.")


def prepared(arguments: list[str], bundle: str = "") -> list[str]:
    """Do what `--import` asks, and spell out the names of bundled configs."""
    ConfigPath.read_text = _read_config  # type: ignore[method-assign,assignment]
    result = []
    for argument in arguments:
        result += argument.split("=", 1) if argument.startswith(("--config=", "--import=")) else [argument]
    for place, (option, value) in enumerate(pairwise(result), 1):
        is_cramped = option.startswith("--") and re.fullmatch(r"\{[^:{}\"']+:\d[^{}]*\}", value)
        require(not is_cramped, f"{option} needs a space after each colon, as in {{sick: 0.02}}.")
        if option == "--import":
            import_own(value)
        elif option in ("--config", "-c") and not Path(value).is_file():
            bundled = {file.stem: file for file in Path(str(files("alma_lightning.configs")), bundle).glob("*.yaml")}
            name = value.removeprefix("configs/").removeprefix(f"{bundle}/").removesuffix(".yaml")
            known = [*bundled, *map(str, Path(value).parent.glob("*.y*ml"))]
            require(name in bundled, f"There is no config {quote(value)}.{suggest(value, known)}")
            result[place] = str(bundled[name])
        elif option in ("--config", "-c"):
            lines = Path(value).read_bytes().splitlines()
            unpriced = [str(number) for number, line in enumerate(lines, 1) if re.match(rb"[^#]*cost: *PRICE\b", line)]
            where = ", ".join(unpriced[:20]) + f" and {len(unpriced) - 20:,} more" * (len(unpriced) > 20)
            require(not unpriced, f"{value} still says PRICE on line {where}. Put each price there.")
            for number, line in enumerate(lines, 1):
                has_comma = re.match(rb"[^#]*cost: *\d+,\d", line)
                require(not has_comma, f"{value}, line {number}: write the cost with a decimal point, and no comma.")
    return result


def _read_config(path: ConfigPath) -> str:
    """jsonargparse would take the locale's encoding, which on Windows is not the UTF-8 that `init` writes."""
    try:
        return Path(path.absolute).read_text("utf-8-sig")
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def settle_paths(config: Namespace) -> None:
    """A data path is looked for from the working folder, then from the config's. It is saved in full."""
    folders = [Path.cwd(), *(Path(file.absolute).parent for file in config.get("config") or [])]

    def settled(path: str) -> str:
        return str(next((place for folder in folders if (place := folder / Path(path).expanduser()).exists()), path))

    for key in (f"data.init_args.{name}" for name in ("path", "fasta", "taxonomy", "results.path")):
        if isinstance(given := config.get(key), dict):
            config[key] = {name: settled(path) for name, path in given.items()}
        elif given:
            config[key] = settled(given)
