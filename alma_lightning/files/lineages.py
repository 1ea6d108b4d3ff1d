"""Lineages as the reference databases write them: in a FASTA header, or in QIIME 2's taxonomy file."""

import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import pandas as pd

from alma_lightning.errors import require, some
from alma_lightning.files.opening import lines_of, reading

LINEAGE = "lineage"  # the column that has each as it was written, if that is a form which QIIME 2 reads
# From the top down, each with the letter that stands for it in a lineage.
RANKS = {rank: rank[0] for rank in ("domain", "kingdom", "phylum", "class", "order", "family", "genus", "species")}
_BY_PREFIX = {prefix: rank for rank, letter in RANKS.items() for prefix in (letter, rank)}
_BY_PREFIX |= {"sk": "domain", "superkingdom": "domain"}
_LINNAEAN = list(RANKS)[1:]
_OF_PR2 = {8: ["kingdom", "supergroup", "division"], 9: ["domain", "supergroup", "division", "subdivision"]}
_OF_BOLD = {9: ["subfamily"], 10: ["subfamily", "tribe"]}  # between family and genus. The last field is a subspecies

_DOMAIN = r"(?:Eukaryota|Bacteria|Archaea|Viruses)"
_PROCESS_ID = r"[A-Z][A-Z\d]+-\d\d"
_MARKER = (
    r"(?i:(?:CO[IX1]|CYTB|ND\d|ITS|rbcL|matK|trn[HL]|EF1|CAD|H3|\d\dS|Wnt1|D-loop)[\w-]{0,8})"  # BOLD's usual ones
)
_HEADERS = [
    r"(?P<id>.*?)[;\s]*(?<![^;\s])tax=(?P<lineage>[^;]*)",  # SINTAX and UTAX
    # UNITE, Greengenes and GTDB, which adds notes in brackets
    r"(?:(?P<id>.*?)[|;\s]+)??(?P<lineage>(?:[dk]|sk|D_0|domain|(?:super)?kingdom)__[^|]*?)(?:\s+\[\w+=|\||$)",
    rf"(?:(?P<id>\S+?)(?:\s+|###))?(?P<lineage>(?:root|{_DOMAIN})_\d+;.*)",  # MIDORI2
    # SILVA and dada2
    r"(?:(?P<id>[^\s;]+)\s+)?(?P<lineage>(?:[A-Z][A-Za-z_]+(?::[a-z]+)?|root);(?![\w-]+=)(?:[A-Za-z].*)?)$",
    rf"(?P<id>[^|]+)(?:\|[^|]*){{3}}\|(?P<lineage>{_DOMAIN}(?::[a-z]+)?(?:\|[^|]*){{7,8}})$",  # PR2's taxo_long
    r"(?P<id>[^|]+)\|.*\|(?P<lineage>[A-Z][a-z]+(?:,[^,|]*){8,9})$",  # BOLD's data packages
    r"(?P<id>\S+)\s+(?P<genus>[A-Z][a-z]+) (?P<species>[a-z]+)$",  # dada2's file of species
    r"(?P<id>[^|\s]+)\|(?P<species>(?P<genus>[A-Z][a-z]+) [a-z][^|]*)\|[\w-]+(?:\|[^|]*)?$",  # BOLD's downloads
    rf"(?P<id>{_PROCESS_ID})\|(?P<species>(?P<genus>[A-Z][a-z]+)_[a-z][^|]*)\|[\w-]+(?:\|[^|]*)?$",
    rf"(?P<id>{_PROCESS_ID})\|(?P<genus>[A-Z][a-z]+)(?P<species>)\|[\w-]+(?:\|[^|]*)?$",  # or a coarser taxon
]
_WITH_A_MARKER = re.compile(rf"{_PROCESS_ID}\|[A-Z][^|]*\|(?P<marker>{_MARKER})(?:\|[^|]*)?$")
_FORMS = list(map(re.compile, _HEADERS))
_PREFIXED = re.compile(r"(?s)(?:([a-z]{1,2}):|([a-z]+)__|D_\d+__)?(.*)")
_WITH_ITS_RANK = re.compile(r"([a-z ]+)_(.+_\d+)")  # as in MIDORI2's superkingdom_Eukaryota_2759
_SINTAX = r",(?=\s*[a-z]:)"  # between its levels
_OF_SILVA = r"\w+\.\d+\.\d+"  # accession, start and stop
_Taxa = dict[str, str]  # by rank, from the top down


def rank_of(column: object) -> str:
    """BOLD's tables write genus_name."""
    return re.sub(r"[\s_]name$", "", str(column).casefold())


def marker_of(header: str) -> str:
    """In one of BOLD's downloads."""
    found = _WITH_A_MARKER.match(header)
    return found["marker"] if found else ""


def split_header(header: str) -> tuple[str | None, str]:
    """The id and the lineage, either of which may be empty. The id is None in a format that has none."""
    if not (found := next(filter(None, (form.match(header) for form in _FORMS)), None)):
        return _first_word(header), ""
    lineage = found.groupdict().get("lineage")
    lineage = f"g__{found['genus']}; s__{found['species']}" if lineage is None else lineage
    return found["id"] and _first_word(found["id"]), lineage.strip()


def read_taxonomy_file(path: Path, charset: str | None) -> dict[str, str]:
    """Each id's lineage. A header, a comment and a further column name no record, and so do no harm."""
    with reading(path):
        rows = [[cell.strip('" \n') for cell in line.split("\t")] for line in lines_of(path, charset)]
    lineages = pd.DataFrame([row[:2] for row in rows if len(row) > 1 and row[0]]).drop_duplicates()
    require(len(lineages), f"{path} is no taxonomy file. Each line needs an id, a tab and a lineage.")
    torn = lineages[0][lineages[0].duplicated()].unique()
    require(not len(torn), f"{path} has several lineages for {some(torn)}. Keep one.")
    return dict(lineages.to_numpy())


def table_of_lineages(lineages: pd.Series, ids: pd.Series | None = None, numbered: bool = False) -> pd.DataFrame:
    """A column for each rank that any lineage has, from the top down, and LINEAGE.

    `ids` are those of the same headers. If `numbered`, ranks that have no letters are level_1 and so on.
    """
    which, distinct = pd.factorize(lineages)
    levels, joints = zip(*map(_levels, distinct), strict=True)
    taxa = [_by_their_names(path, joint) for path, joint in zip(levels, joints, strict=True)]
    bare = {place: _without_prefixes(levels[place], numbered) for place, by_rank in enumerate(taxa) if by_rank is None}
    is_silva = ids is not None and ids.str.fullmatch(_OF_SILVA).all() and not distinct.str.endswith(";").any()
    read = _as_silva if is_silva and not numbered else partial(_by_position, numbered=numbered)
    placed = dict(zip(bare, read(list(bare.values())), strict=True))
    found = [placed[place] if by_rank is None else by_rank for place, by_rank in enumerate(taxa)]
    table = pd.DataFrame(found, range(len(distinct)), _from_the_top(found), dtype="str").fillna("")
    table[LINEAGE] = ["" if joint == _SINTAX else ";".join(path) for path, joint in zip(levels, joints, strict=True)]
    return table.take(which).set_axis(lineages.index)


def cut_after(lineage: str, names: Iterable[str]) -> Iterator[str]:
    """The lineage down to each of these names, which go from the top down. It is empty for one that it lacks."""
    levels, start = lineage.split(";"), 0
    for name in names:
        places = [
            place for place in range(start, len(levels)) if name and f"_{levels[place].strip()}".endswith(f"_{name}")
        ]
        start = places[0] + 1 if places else start
        yield ";".join(levels[:start]) if places else ""


def _levels(lineage: str) -> tuple[list[str], str]:
    """As they are written, and what stands between them."""
    if re.match(r"[a-z]:", lineage):
        return re.split(_SINTAX, lineage), _SINTAX
    joint = ";" if ";" in lineage else "|" if "|" in lineage else "," if lineage.count(",") + 1 in _OF_BOLD else ";"
    return lineage.rstrip("; ").split(joint), joint


def _by_their_names(levels: list[str], joint: str) -> _Taxa | None:
    """None if only their places tell the ranks. What lies below the usual ranks, such as a strain, is left out."""
    if joint == ",":
        ranks = [*_LINNAEAN[:5], *_OF_BOLD[len(levels)], *_LINNAEAN[5:]]
        return {rank: name for rank, name in zip(ranks, levels, strict=False) if name != "None"}
    ranked = [found for level in levels if (found := _WITH_ITS_RANK.fullmatch(level))]
    if any(_BY_PREFIX.get(found[1]) == "domain" for found in ranked):
        return {_BY_PREFIX[found[1]]: found[2] for found in ranked if found[1] in _BY_PREFIX}
    parts = [_PREFIXED.findall(level.strip())[0] for level in levels]
    named = [(letter or word, name.strip('", ')) for letter, word, name in parts if letter or word]
    last = max((place for place, (prefix, _) in enumerate(named) if prefix in _BY_PREFIX), default=len(named))
    return {_BY_PREFIX.get(prefix, prefix): name for prefix, name in named[: last + 1]} or None


def _without_prefixes(levels: list[str], with_root: bool) -> list[str]:
    names = [_PREFIXED.findall(level.strip())[0][2].strip('", ') for level in levels]
    return names if with_root or names[0].lower() not in ("root", "root_1") else names[1:]


def _by_position(lineages: list[list[str]], numbered: bool) -> list[_Taxa]:
    depths = set(map(len, lineages))
    depth, is_pr2 = max(depths, default=0), any(re.match("Eukaryota(:|$)", path[0]) for path in lineages if path)
    ranks = [f"level_{place + 1}" for place in range(depth)]
    if not numbered and depth <= len(_LINNAEAN):
        ranks = _LINNAEAN
    elif not numbered and depth in _OF_PR2 and is_pr2 and len(depths) == 1:
        ranks = [*_OF_PR2[depth], *_LINNAEAN[2:]]
    return [dict(zip(ranks, path, strict=False)) for path in lineages]


def _as_silva(lineages: list[list[str]]) -> list[_Taxa]:
    """The last name is the organism's, at whatever depth. Only the prokaryotes' levels are fixed ranks."""
    genera = {path[-2] for path in lineages if len(path) > 2 and path[-1].startswith(f"{path[-2]} ")}
    taxa = []
    for *path, organism in lineages:
        ranks = _LINNAEAN
        if path[:1] == ["Eukaryota"] or len(path) >= len(ranks):
            ranks = ["kingdom", *(f"level_{place + 1}" for place in range(1, len(path)))]
            ranks[-1] = "genus" if path[-1] in genera else ranks[-1]
        taxa.append(dict(zip(ranks, path, strict=False)) | {"species": organism})
    return taxa


def _from_the_top(lineages: list[_Taxa]) -> list[str]:
    """The usual ranks in their usual order, and every other one just above the rank that follows it."""
    orders = sorted(set(map(tuple, lineages)), key=lambda order: (-len(order), order))
    ranks = [rank for rank in RANKS if any(rank in order for order in orders)]
    if any(order[:2] == ("kingdom", "domain") for order in orders):  # PR2 has its supergroup under the letter d
        ranks[:2] = "kingdom", "domain"
    for order in orders:
        for rank, below in reversed(list(zip(order, [*order[1:], None], strict=True))):
            if rank not in ranks:
                last = ranks.index("genus") if "genus" in ranks and rank.startswith("level_") else len(ranks)
                ranks.insert(min(ranks.index(below), last) if below else last, rank)
    return ranks


def _first_word(words: str) -> str:
    return next(iter(words.split()), "")
