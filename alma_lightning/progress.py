"""How far a long piece of work has come: a bar in a terminal, and a line every half minute in a log."""

import sys
import time

from tqdm.auto import tqdm

from alma_lightning import world

_SECONDS_A_LINE = 30


class Progress(tqdm):
    def __init__(self, done: str, total: int | None) -> None:
        """`done` is such as "cases decided". Only the first rank reports."""
        super().__init__(desc=done, total=total, unit="", disable=bool(world.rank()) or None, leave=False, delay=2)
        self._done, self.count, self._began = done, 0, time.monotonic()
        self._said = self._began

    def update(self, n: int = 1) -> None:
        super().update(n)
        self.count, now = self.count + n, time.monotonic()
        if self.disable and not world.rank() and now - self._said >= _SECONDS_A_LINE:
            count = f"{self.count:,} of {self.total:,}" if self.total else f"{self.count:,}"
            print(f"{count} {self._done}, after {tqdm.format_interval(now - self._began)}", file=sys.stderr, flush=True)
            self._said = now
