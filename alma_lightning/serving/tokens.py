"""The secret that every caller must show."""

import os
import secrets
from pathlib import Path

from alma_lightning.errors import InputError, require
from alma_lightning.files.atomic import OWNER_ONLY, write_text


def token_beside(log: Path) -> str:
    """It is made at the first start. One that another user could have read or written is no secret."""
    file = log.with_name(f"{log.name}.token")
    if not file.exists():
        write_text(file, secrets.token_hex(32) + "\n", OWNER_ONLY)
    remedy = "Delete it, and a new one is made."
    is_private = os.name != "posix" or (file.stat().st_uid == os.getuid() and not file.stat().st_mode & 0o077)
    require(is_private, f"Other users can open {file}. {remedy}")
    try:
        token = file.read_text("ascii").strip()
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {file}. {remedy}") from error
    require(token and token.isprintable(), f"{file} holds no token. {remedy}")
    return token
