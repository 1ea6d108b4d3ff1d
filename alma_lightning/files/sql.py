"""DuckDB, for tables that are too large for memory."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from alma_lightning.files.atomic import writing

_MOST_THREADS = 8  # each wants 125 MB


@contextmanager
def database(cache: Path, megabytes: int = 2000) -> Iterator[Any]:
    """What does not fit in that much memory spills to the cache."""
    import duckdb  # slow to import

    with writing(cache):
        cache.mkdir(parents=True, exist_ok=True)
        spill = TemporaryDirectory(dir=cache)
    settings: dict[str, Any] = {"memory_limit": f"{megabytes}MB", "temp_directory": spill.name}
    settings["threads"] = min(torch.get_num_threads(), _MOST_THREADS, megabytes // 250)
    with spill, duckdb.connect(config=settings | {"preserve_insertion_order": False}) as connection:
        connection.execute("SET enable_progress_bar = " + str(sys.stdout.isatty()))
        yield connection
