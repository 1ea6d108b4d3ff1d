"""A reference collection: its ranks, and the settings that naming specimens needs."""

import re
from pathlib import Path

import pandas as pd

from alma_lightning.conformal.scores import rows_needed
from alma_lightning.drafts.rows import Proposal
from alma_lightning.errors import quote, require, some
from alma_lightning.files.lineages import LINEAGE, rank_of
from alma_lightning.files.sequences import ID, SEQUENCE, is_fasta
from alma_lightning.files.table import Table
from alma_lightning.files.taxa import read_taxa

_FROM_THE_TOP = "domain superkingdom kingdom phylum subphylum class subclass order suborder superfamily family"
_FROM_THE_TOP += " subfamily tribe genus species scientificname subspecies"
_DEPTHS = {rank: depth for depth, rank in enumerate([*_FROM_THE_TOP.split(), *(f"level_{n}" for n in range(1, 40))])}
# Darwin Core's classes Taxon and Identification, and a lineage as a whole
_TAXONOMIC_TERM = re.compile(
    r"(?i)lineage|.*(epithet|nameusage(id)?|scientificname.*|vernacularname|genericname|higherclassification)"
    r"|(verbatim|accepted)?taxon.*|(verbatim|previous)?identifi(cation|ed).*|dateidentified|nomenclatural.*|subgenus"
    r"|(kingdom|phylum|class|order|family|(sub)?genus|species)key"
    r"|.*tax_?id|bin_uri|nuc_basecount|marker_?code"  # BOLD's
)
_NOVELTIES = (0.02, 0.05)
_COMFORTABLE = 5  # times the fewest rows that work


def ranks_in(table: Table) -> list[str]:
    """The columns that are named after a rank, finest first. In a FASTA file, its lineages give the order."""
    if is_fasta(Path(table.source)):
        return [name for name in table if name not in (ID, SEQUENCE, LINEAGE)][::-1]
    is_bolds = "genus_name" in table  # elsewhere, a family_name is a person's
    ranks = [name for name in table if (rank_of(name) if is_bolds else name.casefold()) in _DEPTHS]
    return sorted(ranks, key=lambda name: -_DEPTHS[rank_of(name)])


def finest_usable_rank(table: Table) -> str:
    """The finest rank at which enough records calibrate, or else the one at which most do."""
    names = read_taxa(table.only(ranks_in(table))).names
    usable = pd.Series({rank: _calibrating(taxa) for rank, taxa in names.items() if taxa.nunique() > 1}, dtype=int)
    require(len(usable), f"The records of {table.source} name no two taxa. Check their lineages.")
    return str(usable.clip(upper=_COMFORTABLE * rows_needed(_NOVELTIES[-1])).idxmax())


def terms_to_leave_out(table: Table) -> list[str]:
    """The columns of a reference that say what a specimen is, and so can be no measurement of it."""
    return [name for name in table if _TAXONOMIC_TERM.fullmatch(name)]


def ranks_around(table: Table, label: str) -> tuple[list[str], list[str]]:
    """The finer and the coarser ranks, if the label is one. The words class and order alone make no taxonomy."""
    ranks = ranks_in(table)
    if label not in ranks or len(ranks) < 2 or set(map(rank_of, ranks)) <= {"class", "order", "domain"}:
        return [], []
    place = ranks.index(label)
    return ranks[:place], ranks[place + 1 :]


def propose_references(table: Table, label: str, ranks: list[str], group: str | None) -> Proposal:
    names = read_taxa(table.only([label, *ranks])).names[label]
    sizes, sharing = names.value_counts(), _calibrating(names)
    calibrating = min(sharing, table[group].nunique()) if group else sharing
    novelty = next((share for share in _NOVELTIES if calibrating >= _COMFORTABLE * rows_needed(share)), _NOVELTIES[-1])
    found = f"{sizes.sum():,} of {len(table):,} specimens name their {quote(label)}, of which there are {len(sizes):,}."
    lines = [
        found + (f" Where that is unsure, the answer is at {some(ranks, 8)}." if ranks else ""),
        f"All become references. {sharing:,} share their taxon with another, and calibrate by being left out.",
        *([f"They count as {calibrating:,}, since those of one {quote(group)} go together."] if group else []),
    ]
    if calibrating < rows_needed(novelty):
        lines.append(f"That is TOO FEW: {rows_needed(novelty)} are needed. Add specimens, or take a coarser --label.")
    return Proposal(within_orders=False, lines=lines, novelty=novelty)


def _calibrating(names: pd.Series) -> int:
    """A taxon's only specimen cannot be left out."""
    return int(names.dropna().duplicated(keep=False).sum())
