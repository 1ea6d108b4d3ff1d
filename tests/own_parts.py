"""Encoders and networks as a user would write them, outside the package."""

from dataclasses import dataclass

import torch
from torch import nn

from alma_lightning import Encoder


class Convolution(nn.Module):
    def __init__(self, channels=1, filters=8):
        super().__init__()
        self.channels, self.filters = channels, filters
        self.layers = nn.Sequential(
            nn.Conv1d(channels, filters, 5), nn.BatchNorm1d(filters), nn.ReLU(), nn.Dropout(0.1)
        )

    def forward(self, signals):
        return self.layers(signals.view(len(signals), self.channels, -1)).amax(2)


class Residual(nn.Module):
    def __init__(self, width, hidden=16):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(width, hidden), nn.BatchNorm1d(hidden), nn.GELU(), nn.Dropout(0.05))

    def forward(self, features):
        return torch.cat([features, self.inner(features)], 1)


@dataclass
class LetterOptions:
    alphabet: str = "aeiou"


class Letters(Encoder):
    Options = LetterOptions

    def forward(self, cells):
        return torch.tensor([[word.count(each) for each in self.options.alphabet] for word in cells.iloc[:, 0]]).float()


class Embedded(Encoder):
    """It learns from the cells in `fit`, and from the labels through its parameters."""

    def __init__(self, modality, fitted):
        super().__init__(modality, fitted)
        self.vectors = nn.Embedding(len(fitted["words"]), 4)

    @classmethod
    def fit(cls, modality, cells):
        return cls(modality, {"words": sorted(cells.iloc[:, 0].unique())})

    def forward(self, cells):
        return self.vectors(
            torch.tensor([self.fitted["words"].index(word) for word in cells.iloc[:, 0]], device=self.device)
        )


class Broken(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how = how

    def forward(self, signals):
        return {"shape": signals[:, None], "nan": (signals[:, :2] + 50).log()}[self.how]


class Narrow(nn.Module):
    """So narrow that it keeps only what its training asks of it."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
        self.last = nn.Linear(8, 4)

    def forward(self, images):
        return self.last(self.layers(images).mean((2, 3)))
