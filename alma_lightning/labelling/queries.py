"""Which pool cases to label. Each strategy takes linear time in the pool, and returns positions in it."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from alma_lightning.beliefs import Belief

Query = Literal["diverse", "epistemic", "neighbours", "random"]
_CHUNK = 8192
_CHUNK_PROBABILITIES = 8_000_000
_SHORTLIST = 5  # cases considered for each one that `diverse` takes


class Pool(NamedTuple):
    """The unlabelled cases as one stage sees them. Nothing is computed until a strategy asks."""

    size: int
    features: Callable[[Tensor], Tensor]  # positions -> (cases, width)
    believe: Callable[[Tensor], Belief]  # features -> belief
    unresolved: Tensor  # (cases, width) validation cases that the stage left open
    generator: torch.Generator
    classes: int = 2
    coordinates: Callable[[Tensor], Tensor] = torch.as_tensor  # features -> where like cases lie near

    def each(self, score: Callable[[Belief], Tensor]) -> Tensor:
        chunks = torch.arange(self.size).split(min(_CHUNK, _CHUNK_PROBABILITIES // self.classes))
        return torch.cat([score(self.believe(self.features(chunk))) for chunk in chunks])


def random(pool: Pool, count: int) -> Tensor:
    return torch.randperm(pool.size, generator=pool.generator)[:count]


def epistemic(pool: Pool, count: int) -> Tensor:
    return pool.each(lambda belief: belief.epistemic).topk(count).indices


def neighbours(pool: Pool, count: int) -> Tensor:
    """Each unresolved case's nearest in the pool, then each one's second nearest, and so on."""
    if not len(pool.unresolved):
        return epistemic(pool, count)
    seeds = pool.unresolved[torch.randperm(len(pool.unresolved), generator=pool.generator)[: min(count, 500)]]
    depth = min(count, 20 * count // len(seeds) + 1)
    distances, nearest = torch.empty(len(seeds), 0), torch.empty(len(seeds), 0, dtype=torch.long)
    for chunk in torch.arange(pool.size).split(_CHUNK):
        to_chunk = torch.cdist(pool.coordinates(seeds), pool.coordinates(pool.features(chunk)))
        distances = torch.cat([distances, to_chunk], 1)
        distances, kept = distances.topk(min(depth, distances.shape[1]), largest=False)
        nearest = torch.cat([nearest, chunk.expand(len(seeds), -1)], 1).gather(1, kept)
    # Where the seeds share their neighbours, random cases make up the number.
    ranked = nearest.T.flatten().tolist() + random(pool, count).tolist()
    return torch.tensor(list(dict.fromkeys(ranked))[:count])


def diverse(pool: Pool, count: int) -> Tensor:
    """From the cases nearest a tie between two classes, a batch that is spread out as k-means++ spreads centres."""
    doubt = pool.each(lambda belief: 1 + belief.probabilities.topk(2).values.diff()[:, 0])
    doubt, shortlist = doubt.topk(min(_SHORTLIST * count, pool.size))
    features, doubt = pool.coordinates(pool.features(shortlist)), doubt.float() + 1e-6
    norms, gaps, chosen = features.square().sum(1), torch.full_like(doubt, 1e30), []
    for chance in torch.rand(count, generator=pool.generator, dtype=torch.float64):
        odds = (doubt.square() * gaps).double().cumsum(0)
        pick = int(torch.searchsorted(odds, chance * odds[-1], right=True))
        gaps = gaps.minimum(torch.addmv(norms + norms[pick], features, features[pick], alpha=-2).clamp_min_(1e-6))
        gaps[pick] = 0
        chosen.append(pick)
    return shortlist[chosen]


STRATEGIES = {strategy.__name__: strategy for strategy in (diverse, epistemic, neighbours, random)}
REASONS = {  # for a label sheet, with the name of the asking stage
    "diverse": "Near a tie between two classes, by {}",
    "epistemic": "The model has seen few like it, by {}",
    "neighbours": "Like cases that {} leaves unanswered",
    "random": "Drawn at random, for {}",
}
