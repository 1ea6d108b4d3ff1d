"""The `alma` command. A subcommand's module is imported only when it runs, so `alma --help` is instant."""

import argparse
import atexit
import gc
import logging
import os
import re
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module

from alma_lightning import requeue
from alma_lightning.errors import AlmaWarning, InputError, plain, tolerate_any_letter

_SCAFFOLDING = re.compile(r"Parser key|Does not validate|Subtypes:|Errors:|Problem with given|Expected a path but|$")
_WORKER_DIED = re.compile(r"DataLoader worker \(pid")
_HANDLE_SIGNALS = ("training", "studying")  # through Lightning
COMMANDS = {
    "init": ("drafting", "Write a config for your table, to fill in its prices."),
    "fit": ("training", "Train, buy labels, calibrate and write the report."),
    "predict": ("predicting", "Decide on new cases: answer, measure more, or abstain."),
    "serve": ("serving", "Decide over HTTP and on a page for the bench, with a log for the monitor."),
    "backup": ("backing_up", "Copy the service's log and its photos, while it runs."),
    "test": ("training", "Check a checkpoint on its test rows, or monitor it on later cases."),
    "validate": ("training", "Fit again on many splits, or without each site or period, for steady figures."),
    "calibrate": ("rewriting", "Change a checkpoint's alpha, guarantee or prices, without retraining."),
    "update": ("updating", "Learn from later cases or verified specimens, and follow the audits."),
    "export": ("rewriting", "Write a checkpoint without held-out rows or ids, or a flowchart as SQL."),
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
    # Threads that spin as they wait make a job several times slower once another program wants a core.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    if command in ("fit", "predict", "prepare", "study"):
        requeue.on_signal()  # before the imports, which take seconds
    tolerate_any_letter()
    with warnings.catch_warnings(), nullcontext() if COMMANDS[command][0] in _HANDLE_SIGNALS else _tidy_on_sigterm():
        if not sys.warnoptions:  # the libraries' advice is for programmers
            warnings.simplefilter("ignore")
        try:
            gc.disable()  # imports make millions of objects and no garbage
            module = import_module(f"{__name__}.{COMMANDS[command][0]}")
            gc.freeze()
            atexit.register(gc.unfreeze)  # or triton reports what was never collected as leaks
            gc.enable()
            _show_only_what_concerns_the_user()
            getattr(module, command)(arguments[1:])
        except Exception as error:
            if any(_WORKER_DIED.match(str(link)) and "signal: Terminated" in str(link) for link in _causes(error)):
                sys.exit(128 + signal.SIGTERM)  # SLURM signals every process of a job
            said = _one_line(error, with_checkpoint="--ckpt_path" in str(arguments))
            sys.unraisablehook = lambda _: None  # a writer that was stopped by a full disk fails once more as it closes
            sys.exit(f"Error: {said}")
        except KeyboardInterrupt:
            sys.exit(130)


@contextmanager
def _tidy_on_sigterm() -> Iterator[None]:
    """Leave by an exception, so that no draft stays behind."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _show_only_what_concerns_the_user() -> None:
    for library in ("lightning.pytorch", "lightning.fabric", "huggingface_hub", "torch.utils.flop_counter"):
        logging.getLogger(library).setLevel(logging.ERROR)
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
    warnings.simplefilter("default", AlmaWarning)
    warnings.showwarning = lambda message, *_, **__: print(f"Warning: {message}", file=sys.stderr)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _one_line(error: BaseException, with_checkpoint: bool) -> str:
    """Unwrap bad input from the config parser. A fault of ours keeps its traceback, unless a checkpoint was read."""
    for link in _causes(error):
        if isinstance(link, InputError):
            return " ".join(str(link).split())
        if isinstance(link, RuntimeError) and _WORKER_DIED.match(str(link)):
            return "A worker that loads cases has died. Allow more memory and /dev/shm, or use fewer `workers`."
    if isinstance(error, MemoryError):
        return "Memory ran out. Allow the job more, or use fewer rows."
    if not isinstance(error, argparse.ArgumentError):
        if not with_checkpoint or sys.flags.dev_mode:
            raise error
        cause = "If the checkpoint is the one that `fit` wrote, the fault is ALMA's, and PYTHONDEVMODE=1 shows where."
        return f"This was not expected: {plain(repr(error))[:200]}. A damaged checkpoint can cause it. {cause}"
    keys, lines = [], [line.strip(" -") for line in str(error).splitlines()]
    while len(lines) > 1 and _SCAFFOLDING.match(lines[0]):
        keys += re.findall(r'^Parser key "(.*?)"', lines.pop(0))
    cause = lines[0] if len(lines) < len(str(error).splitlines()) else " ".join(str(error).split())
    cause = re.sub(r"<class '(?:.*?\.)?(\w+)'>|typing\.Literal", lambda found: found[1] or "choice of ", cause)
    where = f"In the setting {'.'.join(keys)}: " if keys else ""
    return f"{where}{cause[:400].rstrip('.')}. Correct the config or the option; --help lists the settings."
