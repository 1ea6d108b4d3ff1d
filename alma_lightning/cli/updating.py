"""update, which needs a checkpoint and no Lightning."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from jsonargparse import Namespace
from torch import Tensor
from torch.nn.functional import pad

from alma_lightning import seeds
from alma_lightning.cases import Split
from alma_lightning.checkpoint import storage
from alma_lightning.cli.options import add_file_options, checkpoint_parser, prepared, require_new
from alma_lightning.errors import require, some, warn
from alma_lightning.files.fasta import Fastas
from alma_lightning.files.ids import read_ids
from alma_lightning.files.lineages import LINEAGE
from alma_lightning.files.readers import read_table
from alma_lightning.files.related import named_groups
from alma_lightning.files.sequences import is_fasta, read_references, under_names
from alma_lightning.files.table import Table
from alma_lightning.inference.loading import model_in, with_model
from alma_lightning.inference.model import FittedModel
from alma_lightning.judging.forecast import untested_metrics
from alma_lightning.modality import fasta_columns
from alma_lightning.planning.updating import Update, references_of, relabelled
from alma_lightning.report.words import cautions, promise


def update(arguments: list[str]) -> None:
    parser = checkpoint_parser("update", "The new checkpoint.")
    parser.add_argument("--input", type=Path, required=True, help="Verified specimens: a table, or FASTA.")
    parser.add_argument("--taxonomy", type=Path | None, help="The lineages of a FASTA file, as QIIME 2 writes them.")
    add_file_options(parser)
    given = parser.parse_args(prepared(arguments))
    require_new(given.output)
    checkpoint = storage.load(given.ckpt_path)
    model, split = model_in(checkpoint, given.ckpt_path, given.trust), checkpoint["alma"]["record"]["split"]
    references_of(model)
    specimens, ids = _new_specimens(given, model, split)
    groups = _groups_of(specimens, ids, model.layout.group, split)
    apart = _apart_from_calibration(ids, groups, split)
    change = Update(model, specimens.take(apart), ids[apart], groups[apart])
    change.apply()
    if model.layout.id_column:
        _count_as_training_rows(split, change.ids, change.groups)
    metrics, conflicts = untested_metrics(model), list(change.conflicts())
    storage.save(with_model(checkpoint, model), given.output)
    print(f"References added: {len(change.ids):,}. New classes: {some(change.new_classes) or 'none'}.")
    print(promise(metrics))
    for caution in (*cautions(metrics), *conflicts):
        warn(caution)
    if not conflicts:
        print("Each comes back under its own name.")
    print(f"The checkpoint is {given.output}")


def _new_specimens(given: Namespace, model: FittedModel, split: dict[str, Any]) -> tuple[Table, pd.Series]:
    """The specimens that the model lacks, and their ids."""
    table, id_column = _read(given, model), model.layout.id_column
    table.expand(model.layout.label, "the label")
    if not id_column:
        return table, f"{given.input.name}:" + read_ids(table, None)
    ids = read_ids(table, table.expand(id_column, "the id")[0])
    # A test row has taught and calibrated nothing, so it may become a reference.
    keys = seeds.keys_of(ids)
    was_used = np.isin(keys, split["keys"][split["split"] <= Split.CALIBRATION])
    was_in_the_pool = np.isin(keys, split["keys"][split["split"] == Split.TRAIN]) & ~_are_references(model, ids)
    is_known = was_used & ~was_in_the_pool
    if is_known.any():
        remedy = "To correct a reference, change it in the table and fit again."
        renamed = some(relabelled(model, table.take(is_known), ids[is_known]))
        require(not renamed, f"{given.input} gives {renamed} another name than the model has. {remedy}")
        require(not is_known.all(), f"The model has every specimen of {given.input} already. {remedy}")
        warn(f"The model has {some(ids[is_known])} already, so they are left out.")
    return table.take(~is_known), ids[~is_known]


def _groups_of(specimens: Table, ids: pd.Series, column: str | None, split: dict[str, Any]) -> Tensor:
    """Each one's group (rows,). A specimen of the fit's table keeps the one that it had there."""
    named = seeds.keys_of(named_groups(specimens.cells, ids, column if column in specimens else None))
    earlier = dict(zip(split["keys"].tolist(), split["groups"].tolist(), strict=True))
    return torch.tensor(list(map(earlier.get, seeds.keys_of(ids).tolist(), named.tolist())))


def _apart_from_calibration(ids: pd.Series, groups: Tensor, split: dict[str, Any]) -> np.ndarray:
    """A calibration row that found its own group among the references would make the thresholds too bold."""
    related = torch.isin(groups, split["groups"][split["split"] == Split.CALIBRATION]).numpy()
    found = f"The groups of {some(ids[related])} calibrate this model, so those specimens cannot be references."
    remedy = "Add them to your table, and fit again."
    require(not related.all(), f"{found} {remedy}")
    if related.any():
        warn(f"{found} They are left out. {remedy}")
    return ~related


def _are_references(model: FittedModel, ids: pd.Series) -> np.ndarray:
    """A row of the pool is none. A checkpoint that kept no ids cannot tell, and counts each as one."""
    known = {name for modality in range(len(model.names)) for name in references_of(model).ids_of(modality)}
    return np.array([name in known for name in ids], bool) | ("" in known)


def _read(given: Namespace, model: FittedModel) -> Table:
    layout, markers = model.layout, fasta_columns(model.modalities)
    labels = model.taxonomy.ranks if model.taxonomy else [layout.label]
    wanted = [*model.decider().columns, *labels, *filter(None, [layout.group])]
    if is_fasta(given.input):
        require(not given.fasta, "--fasta goes with a table, and --input is FASTA itself. Give one of them.")
        references = read_references(given.input, given.taxonomy, given.charset, labels)
        return under_names(references, layout.id_column, markers).select([*wanted, LINEAGE])
    require(not given.taxonomy, "--taxonomy goes with a FASTA file. A table has a column for each rank.")
    table = layout.blanked(read_table(given.input, wanted, given.sheet, given.charset))
    if given.fasta:
        fasta = Fastas(given.fasta, layout.id_column, markers, given.charset)
        table = fasta.fill(table)
        fasta.warn_of_unmatched()
    return table


def _count_as_training_rows(split: dict[str, Any], ids: pd.Series, groups: Tensor) -> None:
    """So that `alma test` never takes them, or the rest of their groups, for new cases."""
    keys = torch.tensor(seeds.keys_of(ids))
    split["split"][torch.isin(split["groups"], groups) & (split["split"] == Split.TEST)] = Split.UNUSED
    split["split"][torch.isin(split["keys"], keys)] = Split.TRAIN
    is_new = ~torch.isin(keys, split["keys"])
    padding = (0, int(is_new.sum()))
    split["keys"] = torch.cat([split["keys"], keys[is_new]])
    split["groups"] = torch.cat([split["groups"], groups[is_new]])
    split["split"] = pad(split["split"], padding, value=Split.TRAIN)
    split["marks"] = {name: pad(own, padding) for name, own in split["marks"].items()}
