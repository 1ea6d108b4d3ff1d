"""What the tests of the service share."""

import io
import json
from pathlib import Path

import pandas as pd

from tests.defaults.clinic import patients
from tests.support import succeeds


def visits(rows, seed=0):
    return patients(rows, seed, prevalence=0.3).assign(ward=["north", "south"] * (rows // 2))


def logged(client, query=""):
    return pd.read_csv(io.StringIO(client.ask(f"/log{query}")), dtype="str", keep_default_na=False)


def saving(client, name, cells=None, **more):
    """The reply to a save from a page that is up to date."""
    known = client.send(f"/bench/case?id={name}").content
    start = {"version": known["version"]} if "version" in known else {"version": 0, "action": "start"}
    return client.send("/bench/case", {"id": name, "cells": cells or {}} | start | more)


def saved(client, name, cells=None, **more):
    reply = saving(client, name, cells, **more)
    assert reply.status == 200, reply.content
    return reply.content


def cells_of(client, name):
    """As the log's table has them."""
    table = logged(client)
    return {column: cell for column, cell in table.set_index(table.columns[0]).loc[name].items() if cell}


def monitored(config, checkpoint, path):
    """By `alma test`."""
    files = "--config", config, "--ckpt_path", checkpoint, "--data.path", path
    succeeds("test", *files, "--trainer.default_root_dir", "tested")
    return json.loads(Path("tested/metrics.json").read_text())["monitor"]
