"""update, which needs a checkpoint and no Lightning."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from jsonargparse import Namespace
from torch.nn.functional import pad

from alma_lightning import seeds
from alma_lightning.cases import Split
from alma_lightning.checkpoint import storage
from alma_lightning.cli.options import add_file_options, checkpoint_parser, prepared
from alma_lightning.errors import require, some, warn
from alma_lightning.files.fasta import Fastas
from alma_lightning.files.headers import expand, select_columns
from alma_lightning.files.ids import read_ids
from alma_lightning.files.sequences import is_fasta, read_references, under_names
from alma_lightning.files.tables import read_table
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
    require(not given.output.exists(), f"{given.output} exists already. Name a new file.")
    checkpoint = storage.load(given.ckpt_path)
    model, split = model_in(checkpoint, given.ckpt_path, given.trust), checkpoint["alma"]["record"]["split"]
    references_of(model)
    change = Update(model, *_new_specimens(given, model, split))
    change.apply()
    if model.layout.id_column:
        _count_as_training_rows(split, change.ids)
    metrics, conflicts = untested_metrics(model), list(change.conflicts())
    storage.save(with_model(checkpoint, model), given.output)
    print(f"References added: {len(change.ids):,}. New classes: {some(change.new_classes) or 'none'}.")
    print(promise(metrics))
    for caution in (*cautions(metrics), *conflicts):
        warn(caution)
    if not conflicts:
        print("Each comes back under its own name.")
    print(f"The checkpoint is {given.output}")


def _new_specimens(given: Namespace, model: FittedModel, split: dict[str, Any]) -> tuple[pd.DataFrame, pd.Series]:
    """The specimens that the model lacks, and their ids."""
    table, id_column = _read(given, model), model.layout.id_column
    expand(table, model.layout.label, "the label")
    if not id_column:
        return table, f"{given.input.name}:" + read_ids(table, None)
    ids = read_ids(table, expand(table, id_column, "the id")[0])
    # A test row has taught and calibrated nothing, so it may become a reference.
    is_known = np.isin(seeds.keys_of(ids), split["keys"][split["split"] <= Split.CALIBRATION])
    is_known &= ~np.isin(seeds.keys_of(ids), split["keys"][split["split"] == Split.TRAIN]) | _are_references(model, ids)
    if is_known.any():
        remedy = "To correct a reference, change it in the table and fit again."
        renamed = some(relabelled(model, table[is_known], ids[is_known]))
        require(not renamed, f"{given.input} gives {renamed} another name than the model has. {remedy}")
        require(not is_known.all(), f"The model has every specimen of {given.input} already. {remedy}")
        warn(f"The model has {some(ids[is_known])} already, so they are left out.")
    return table[~is_known], ids[~is_known]


def _are_references(model: FittedModel, ids: pd.Series) -> np.ndarray:
    """A row of the pool is none. A checkpoint that kept no ids cannot tell, and counts each as one."""
    known = {name for modality in range(len(model.names)) for name in references_of(model).ids_of(modality)}
    return np.array([name in known for name in ids], bool) | ("" in known)


def _read(given: Namespace, model: FittedModel) -> pd.DataFrame:
    layout, markers = model.layout, fasta_columns(model.modalities)
    wanted = [*model.decider().columns, *(model.taxonomy.ranks if model.taxonomy else [layout.label])]
    if is_fasta(given.input):
        references = read_references(given.input, given.taxonomy, given.charset)
        return select_columns(under_names(references, layout.id_column, markers), wanted)
    require(not given.taxonomy, "--taxonomy goes with a FASTA file. A table has a column for each rank.")
    table = layout.blanked(read_table(given.input, wanted, given.sheet, given.charset))
    if given.fasta:
        fasta = Fastas(given.fasta, layout.id_column, markers)
        table = fasta.fill(table)
        fasta.warn_of_unmatched()
    return table


def _count_as_training_rows(split: dict[str, Any], ids: pd.Series) -> None:
    """So that `alma test` never takes them for new cases."""
    keys = torch.tensor(seeds.keys_of(ids))
    split["split"][torch.isin(split["keys"], keys)] = Split.TRAIN
    new = keys[~torch.isin(keys, split["keys"])]
    split["keys"], split["groups"] = (torch.cat([split[name], new]) for name in ("keys", "groups"))
    split["split"] = pad(split["split"], (0, len(new)), value=Split.TRAIN)
    split["marks"] = {name: pad(own, (0, len(new))) for name, own in split["marks"].items()}
