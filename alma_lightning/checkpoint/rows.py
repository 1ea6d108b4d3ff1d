"""The part of a finished checkpoint that holds cases and ids. It lies in a file of its own, beside the model."""

from pathlib import Path
from typing import Any

# What stands in the model's file in place of each. A split of None is one that lies elsewhere.
PRIVATE: dict[str, dict[str, Any]] = {
    "model": {"held_out": None, "held_out_strata": {}, "trained": None, "learnt": None, "track": None},
    "record": {"split": None, "ledger": {}},
}
ROWS = "alma.rows"


def rows_file(checkpoint: Path) -> Path:
    return checkpoint.with_name(f"{checkpoint.name.removesuffix('.ckpt')}.rows")


def rows_under_way(checkpoint: Path, digest: str) -> Path:
    """Where new rows lie until their checkpoint has replaced the old one."""
    return rows_file(checkpoint).with_suffix(f".{digest[:8]}.rows")


def parted(saved: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A checkpoint's own part without its cases, and those."""
    rows = {part: {name: saved[part].get(name) for name in names} for part, names in PRIVATE.items()}
    return joined(saved, PRIVATE), rows


def joined(saved: dict[str, Any], rows: dict[str, Any]) -> dict[str, Any]:
    return saved | {part: saved[part] | rows[part] for part in PRIVATE}
