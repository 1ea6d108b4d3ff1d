"""Labels from a modality that is trusted. It names a case that plainly matches the labelled rows of one class."""

import torch
from torch import Tensor

from alma_lightning.references.index import NO_CLASS, Index, Nearest

_MOST_SAMPLED_ROWS = 1000
_USUAL = 0.99  # the share of rows whose own class lies within a plain match
_MOST_WRONG = 0.01  # of the labelled rows that it would name, each without its own group


def plain_matches(kind: type[Index], known: tuple[Tensor, Tensor, Tensor], queries: Tensor) -> Tensor:
    """The class (queries,), or NO_CLASS. `known` has the labelled rows' features, labels and groups."""
    features, labels, groups = known
    nothing = torch.full([len(queries)], NO_CLASS)
    if not (len(labels) and len(queries)):
        return nothing
    index, sample = kind(*known), slice(None, None, len(labels) // _MOST_SAMPLED_ROWS + 1)
    usual, labels = index.nearest(features[sample], groups[sample]), labels[sample]
    if not len(to_own_class := usual.distances[usual.classes == labels[:, None]]):
        return nothing
    radius = min(to_own_class.quantile(_USUAL).item(), index.farthest_match)
    near = usual.distances[:, 0] <= radius
    leads, order = _lead(usual)[near].sort(descending=True, stable=True)
    wrong = (usual.classes[:, 0] != labels)[near][order].cumsum(0)
    is_sound = wrong <= _MOST_WRONG * torch.arange(1, len(wrong) + 1)
    sound = int(is_sound.nonzero().max()) + 1 if is_sound.any() else 0
    least_lead = leads[sound] if sound < len(leads) else 0
    found = index.nearest(queries)
    is_plain = (found.distances[:, 0] <= radius) & (_lead(found) > least_lead) & bool(sound)
    return found.classes[:, 0].where(is_plain, NO_CLASS)


def _lead(nearest: Nearest) -> Tensor:
    return nearest.distances[:, 1] - nearest.distances[:, 0]
