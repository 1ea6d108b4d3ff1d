"""A user's own estimators, written against release 1.0.0 as its docs describe. Never edit them."""

import torch

from alma_lightning import DeepEnsemble, Estimator


class ClassMeans(Estimator):
    def __init__(self, members=4):
        super().__init__()
        self.members = members

    def build(self, width, classes):
        self.register_buffer("centres", torch.zeros(self.members, classes, width))

    def finish(self, rows):
        weights = torch.rand(self.members, 1, len(rows.labels), generator=torch.Generator().manual_seed(self.seed))
        weights = weights.to(self.device) * torch.nn.functional.one_hot(rows.labels, self.classes).T + 1e-9
        self.centres = weights @ rows.features / weights.sum(2, keepdim=True)

    def forward(self, features):
        return (-(features[None, :, None] - self.centres[:, None]).square().sum(3)).softmax(2)


class Slopes(torch.nn.Module):
    def __init__(self, members, width, classes):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(members, width, classes))


class LinearEnsemble(DeepEnsemble):
    def build(self, width, classes):
        self.net = Slopes(self.members, width, classes)

    def loss(self, features, labels):
        return torch.nn.functional.cross_entropy((features @ self.net.weight).mT, labels, reduction="none").mean(1)

    def forward(self, features):
        return (features @ self.net.weight.double()).softmax(2)
