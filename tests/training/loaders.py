"""An ordinary multi-modal Lightning project, on generated cases. Each dearer modality tells more."""

import io

import torch
import webdataset as wds
from lightning.pytorch import LightningDataModule
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, default_collate


class Tokens(nn.Module):
    """It keeps none of its arguments, so no checkpoint can make it again."""

    def __init__(self, words, width):
        super().__init__()
        self.bag = nn.EmbeddingBag(words, width, padding_idx=0)

    def forward(self, tokens):
        return self.bag(tokens)


class Signals(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.ReLU())

    def forward(self, signal):
        return self.layers(signal["values"].sum(1) / signal["length"][:, None])


def modalities():
    torch.manual_seed(0)
    options = {"epochs": 4, "options": {"learning_rate": 0.05}}
    return [
        {"name": "chart", "cost": 1},
        {"name": "note", "cost": 3, "encoder": Tokens(12, 6)} | options,
        {"name": "signal", "cost": 9, "encoder": Signals()} | options,
    ]


def case(number):
    draw, label = torch.Generator().manual_seed(number), number % 3
    words, length = torch.randint(3, 9, (2,), generator=draw).tolist()
    note = torch.randint(1, 9, (words,), generator=draw)
    note[0] = 9 + label if torch.rand((), generator=draw) < 0.6 else note[0]
    values = torch.randn(length, 2, generator=draw) + 3 * torch.eye(3)[label, :2]
    return {"chart": torch.randn(2, generator=draw) + label, "note": note, "signal": values, "label": label}


def augmented(sample):
    return sample | {"signal": sample["signal"] + 0.1 * torch.randn_like(sample["signal"])}


def collate(samples):
    batch = default_collate([{key: one[key] for key in one if key not in ("note", "signal")} for one in samples])
    notes, signals = ([sample[key] for sample in samples] for key in ("note", "signal"))
    signal = {"values": pad_sequence(signals, True), "length": torch.tensor(list(map(len, signals)))}
    return batch | {"note": pad_sequence(notes, True), "signal": signal}


class Cases(Dataset):
    def __init__(self, numbers, change=dict):
        self.numbers, self.change = numbers, change

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        return self.change(case(self.numbers[index]))


def loader(numbers, change=dict, **settings):
    return DataLoader(Cases(numbers, change), batch_size=32, collate_fn=collate, **settings)


class Mapped(LightningDataModule):
    classes = ("ant", "bee", "wasp")

    def __init__(self, training=augmented):
        super().__init__()
        self.training = training

    def train_dataloader(self):
        return loader(range(300), self.training, shuffle=True)

    def val_dataloader(self):
        return loader(range(1000, 1400))

    def test_dataloader(self):
        return loader(range(2000, 2300))

    predict_dataloader = test_dataloader


class Streamed(Mapped):
    """Its shards are of unequal sizes, and each rank reads its own."""

    def prepare_data(self):
        for name, edges in {"train": (0, 100, 300), "val": (1000, 1150, 1400), "test": (2000, 2100, 2300)}.items():
            for shard in range(2):
                with wds.TarWriter(f"{name}-{shard}.tar") as tar:
                    for number in range(*edges[shard : shard + 2]):
                        tar.write({"__key__": str(number), "pth": case(number)})

    def stream(self, name, change=dict):
        shards = wds.WebDataset(f"{name}-{{0..1}}.tar", shardshuffle=False, nodesplitter=wds.split_by_node)
        samples = shards.map(lambda sample: change(torch.load(io.BytesIO(sample["pth"]))))
        return wds.WebLoader(
            samples.batched(32, collation_fn=lambda part: collate(list(map(_plain, part)))), batch_size=None
        )

    def train_dataloader(self):
        return self.stream("train", self.training)

    def val_dataloader(self):
        return self.stream("val")

    def test_dataloader(self):
        return self.stream("test")


def _plain(sample):
    return {key: value for key, value in sample.items() if not key.startswith("__")}
