"""What was asked of an oracle, and what came back."""

from typing import Any

# id -> its `price`, its `label` once answered, and any `cells` that were measured for it. It is plain data and goes by
# id, so it outlives a checkpoint and a table that grows.
Ledger = dict[str, dict[str, Any]]


def spent(ledger: Ledger) -> float:
    """A case is paid for once it is answered, even with "can't tell"."""
    return float(sum(entry["price"] for entry in ledger.values() if "label" in entry))


def committed(ledger: Ledger) -> float:
    """With the cases that still wait for their answer."""
    return float(sum(entry["price"] for entry in ledger.values()))
