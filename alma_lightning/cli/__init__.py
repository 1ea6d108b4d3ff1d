"""The `alma` command. A subcommand's module is imported only when it runs, so `alma --help` is instant."""

import argparse
import gc
import logging
import sys
import warnings
from importlib import import_module

from alma_lightning import requeue
from alma_lightning.cli.complaints import one_line
from alma_lightning.errors import AlmaWarning

COMMANDS = {
    "init": ("drafting", "Write a config for your table, to fill in its prices."),
    "fit": ("training", "Train, buy labels, calibrate and write the report."),
    "predict": ("predicting", "Decide on new cases: answer, measure more, or abstain."),
    "test": ("training", "Check a checkpoint on its test rows, or monitor it on later cases."),
    "calibrate": ("rewriting", "Change a checkpoint's alpha, guarantee or prices, without retraining."),
    "export": ("rewriting", "Write a checkpoint to hand to others: it holds no held-out rows or ids."),
    "prepare": ("training", "Write shards and tables, and fetch pretrained weights, ahead of `fit`."),
    "study": ("studying", "Compare methods over training sizes and repeats."),
    "audit": ("auditing", "Test uncertainty measures against the axioms of Wimmer et al."),
}


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    listed = "\n".join(f"  {name:<11}{purpose}" for name, (_, purpose) in COMMANDS.items())
    parser = argparse.ArgumentParser(
        "alma",
        description=f"Classify when every measurement has a price.\n\ncommands:\n{listed}",
        epilog="Start with `alma fit --config wine`, or `alma init` on your table. Each command has its own --help.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of the above")
    command = parser.parse_args(arguments[:1] or ["--help"]).command
    if command == "fit":
        requeue.on_signal()  # before the imports, which take seconds
    with warnings.catch_warnings():
        if not sys.warnoptions:  # the libraries' advice is for programmers
            warnings.simplefilter("ignore")
        try:
            gc.disable()  # imports make millions of objects and no garbage
            module = import_module(f"{__name__}.{COMMANDS[command][0]}")
            gc.freeze()
            gc.enable()
            _show_only_what_concerns_the_user()
            getattr(module, command)(arguments[1:])
        except (argparse.ArgumentError, ValueError, TypeError) as error:
            sys.exit(f"Error: {one_line(error)}")
        except KeyboardInterrupt:
            sys.exit(130)


def _show_only_what_concerns_the_user() -> None:
    for library in ("lightning.pytorch", "lightning.fabric", "huggingface_hub", "torch.utils.flop_counter"):
        logging.getLogger(library).setLevel(logging.ERROR)
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
    warnings.simplefilter("default", AlmaWarning)
    warnings.showwarning = lambda message, *_, **__: print(f"Warning: {message}", file=sys.stderr)
