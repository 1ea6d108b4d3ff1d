"""The linear model, the estimator, or both? Out-of-fold rows choose, and fit the temperatures as they do."""

import torch
from torch import Tensor

from alma_lightning.conformal.scores import group_weights

# Simplest first. Each says which it uses of the estimator's log-probabilities, the linear scores and the log prior.
_CANDIDATES = {"linear": (0, 1, 1), "estimator": (1, 0, 0), "blend": (1, 1, 1)}
_STARTS = {"linear": (0, 1, 1), "estimator": (1, 0, 0), "blend": (0.5, 0.5, 0.5)}
_PULL_TO_START = 3.0  # in rows; it keeps a temperature finite where the classes part cleanly
_NEWTON_STEPS = 12
_TREES_AT_FIRST = 0.3
_LEAST_GAIN = 0.02  # of the loss. Trees take longer to ask than all the rest


def choose_blend(opinions: Tensor, labels: Tensor, groups: Tensor) -> tuple[str, list[float]]:
    """The simplest candidate whose log loss is within a standard error of the best, and its three weights.

    `opinions` is (rows, classes, 3). Rows of one group count as one.
    """
    weights = group_weights(groups)
    names = list(_CANDIDATES) if opinions[..., 1].any() else ["estimator"]
    fits = {
        name: _fit(opinions * torch.tensor(_CANDIDATES[name]), opinions.new_tensor(_STARTS[name]), labels, weights)
        for name in names
    }
    group = groups.unique(return_inverse=True)[1]
    losses = {name: group.bincount(_losses(opinions, blend, labels) * weights) for name, blend in fits.items()}
    best = min(losses.values(), key=lambda loss: loss.mean())
    noise = {name: (loss - best).std().nan_to_num() / len(loss) ** 0.5 for name, loss in losses.items()}
    name = next(name for name, loss in losses.items() if (loss - best).mean() <= noise[name])
    return name, fits[name].tolist()


def blend_with_trees(opinions: Tensor, blend: list[float], labels: Tensor, groups: Tensor) -> list[float] | None:
    """Four weights, if the trees' opinion, which stands last, clearly lowers the log loss of this blend of three."""
    weights, used = group_weights(groups), opinions.new_tensor([*map(bool, blend), 0])
    without = _fit(opinions * used, opinions.new_tensor([*blend, 0]), labels, weights)
    used[3] = 1
    with_trees = _fit(opinions * used, without.lerp(torch.eye(4).double()[3], _TREES_AT_FIRST), labels, weights)
    before, after = (_losses(opinions, fit, labels) * weights for fit in (without, with_trees))
    gains = groups.unique(return_inverse=True)[1].bincount(before - after)
    is_clear = gains.mean() > gains.std() / len(gains) ** 0.5 and gains.sum() > _LEAST_GAIN * before.sum()
    return with_trees.tolist() if is_clear else None


def _losses(opinions: Tensor, blend: Tensor, labels: Tensor) -> Tensor:
    return -(opinions @ blend).log_softmax(1).gather(1, labels[:, None])[:, 0]


def _fit(opinions: Tensor, start: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Newton's method on a convex loss, with steps halved until it falls."""

    def loss(blend: Tensor) -> Tensor:
        return _losses(opinions, blend, labels) @ weights + _PULL_TO_START * (blend - start).square().sum() / 2

    blend = start
    for _ in range(_NEWTON_STEPS):
        probabilities = (opinions @ blend).softmax(1)[..., None]
        centred = opinions - (probabilities * opinions).sum(1, keepdim=True)
        slope = -weights @ centred[torch.arange(len(labels)), labels] + _PULL_TO_START * (blend - start)
        curvature = (centred * probabilities * weights[:, None, None]).flatten(0, 1).T @ centred.flatten(0, 1)
        step, before = torch.linalg.solve(curvature + _PULL_TO_START * torch.eye(len(start)), slope), loss(blend)
        while step.norm() > 1e-3 and loss(blend - step) > before:
            step = step / 2
        blend = blend - step
        if step.norm() <= 1e-3:
            break
    return blend
