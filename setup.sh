#!/bin/sh
# Make .venv, with ALMA and the tools that test it. It does nothing if that is done already.
set -eu
cd "$(dirname "$0")"
if ! cmp -s pyproject.toml .venv/installed.toml; then
    python3 -m venv .venv
    .venv/bin/pip install -q -e '.[dev]'
    cp pyproject.toml .venv/installed.toml
fi
