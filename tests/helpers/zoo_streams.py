"""Data sets that shard, shuffle, mix and draw in the ways that users' do."""

import functools
import json
import os
import random
import signal
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from support import own
from torch import nn
from torch.nn import functional as F
from torch.utils.data import (
    ConcatDataset,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    default_collate,
    get_worker_info,
)

X = torch.arange(4.0 * 301).view(-1, 4).sin()
Y = X[:, :3].argmax(1)
SHARED = np.random.default_rng(5)


QUICK = "train.batch_size=8", "train.steps=6", "measure.mfu=false", "dataloader.shuffle=false"
SGD = "optimizer=sgd", "optimizer.lr=0.5", "optimizer.momentum=0"


def words(data, *more, model="Net", **arguments):
    keys = {f"data__{name}": value for name, value in arguments.items()}
    return [*own(model, data, "zoo_streams", **keys), *QUICK, *SGD, *more]


def seen():
    """The rows that the ranks have trained on since the last call, by step and then by rank."""
    files = sorted(Path().glob("seen-*"))
    steps = zip(*(file.read_text().splitlines() for file in files), strict=True)
    rows = [row for step in steps for line in step for row in json.loads(line)]
    for file in files:
        file.unlink()
    return rows


def numbers():
    return [int(row[0]) for row in seen()]


class Net(nn.Sequential):
    def __init__(self):
        blocks = [nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2)]
        super().__init__(*blocks, nn.Sequential(nn.Linear(4, 3)))

    def tensor_plan(self):
        return {"0.0": "columns", "1.0": "rows"}


class Witness(nn.Linear):
    """Writes down the samples that it is trained on, a line for each call."""

    def __init__(self):
        super().__init__(4, 3)
        self.lines = []  # dry runs are undone, so they leave none

    def forward(self, x):
        if self.training:
            self.lines.append(str(x.tolist()))
            Path(f"seen-{os.environ['RANK']}").write_text("\n".join(self.lines))
        return super().forward(x.float() / 300)


def _place(by):
    if "group" in by and dist.is_initialized():
        rank, ranks = dist.get_rank(), dist.get_world_size()
    elif "rank" in by:
        rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    else:
        rank, ranks = 0, 1
    if "worker" in by and (info := get_worker_info()):
        return rank * info.num_workers + info.id, ranks * info.num_workers
    return rank, ranks


class Stream(IterableDataset):
    """`by` names what it shards itself by, and `shuffle` the seed of its order."""

    def __init__(self, numbers, make, by, shuffle):
        self.numbers, self.make, self.by, self.shuffle = numbers, make, by, shuffle
        self.passes = 0
        self.rng = random.Random(0 if shuffle == "kept" else None) if "kept" in shuffle else None

    def __iter__(self):
        numbers, (shard, shards) = list(self.numbers), _place(self.by)
        if self.shuffle == "counted":
            self.passes += 1
            random.Random(self.passes).shuffle(numbers)
        if self.rng:
            self.rng.shuffle(numbers)
        if "halves" in self.by:
            numbers = np.array_split(numbers, shards)[shard].tolist()
        else:
            numbers = numbers[shard::shards]
        if self.shuffle in ("chance", "rank"):
            random.Random(os.environ["RANK"] if self.shuffle == "rank" else None).shuffle(numbers)
        return map(self.make, numbers)


def point(number):
    return X[number], Y[number]


def numbered(number, noise=0.0):
    return torch.tensor([number, noise, 0, 0], dtype=torch.float64), number % 3


class Jitter:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __call__(self, number):
        return numbered(number, self.rng.random())


def by_chance(number):
    return X[number] + np.random.default_rng().random(), Y[number]


def interrupting(number):
    if number == 20:
        os.kill(os.getpid(), signal.SIGINT)
    return point(number)


def damaged(number):
    if number == 35:
        raise OSError("the shard is damaged")
    return point(number)


def streams(by="", shuffle="", val_shuffle="", make="point"):
    """An odd number of validation samples, so that the shards differ in length."""
    make = Jitter() if make == "jitter" else globals()[make]
    return Stream(range(240), make, by, shuffle), Stream(range(240, 301), make, by, val_shuffle)


class Counted(Stream):
    def __init__(self, count):
        super().__init__(range(count), point, "", "")

    def __len__(self):
        return len(self.numbers)


class CountedModule:
    """As much of a LightningDataModule as is needed."""

    def __init__(self, count, drop_last):
        self.loader = torch.utils.data.DataLoader(Counted(count), 8, drop_last=drop_last)

    def train_dataloader(self):
        return self.loader


class Mapped(Dataset):
    def __init__(self, make, count=240):
        self.make, self.count = make, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.make(index)


def mapped(make="numbered"):
    return Mapped(Jitter() if make == "jitter" else globals()[make])


def points():
    return TensorDataset(X[:240], Y[:240]), TensorDataset(X[240:], Y[240:])


def mixup(samples):
    x, y = default_collate(samples)
    y = F.one_hot(y, 3).float()
    return 0.7 * x + 0.3 * x.roll(1, 0), 0.7 * y + 0.3 * y.roll(1, 0)


def mixed_points():
    train, validation = points()
    train.collate_fn = mixup
    return train, validation


def halved(samples):
    x, y = default_collate(samples)
    return x / 2, y


def _draw(generator, index=None):
    if isinstance(generator, torch.Generator):
        return torch.rand((), dtype=torch.float64, generator=generator).item()
    return generator.random()


class _Slotted:
    __slots__ = ("steps",)

    def __init__(self, generator):
        self.steps = [{"noise": (generator,)}]

    def __call__(self, index):
        return _draw(self.steps[0]["noise"][0])


class _Lazy:
    rng = None

    def __call__(self, index):
        self.rng = self.rng or np.random.default_rng(0)
        return self.rng.random()


class _OnTheClass:
    rng = random.Random(0)

    def __call__(self, index):
        return self.rng.random()


def _closed_over():
    draw = np.random.default_rng(0).random
    return lambda index: draw()


def _from_the_module(index):
    return SHARED.random()


def _collating(generator):
    source = Mapped(float)
    source.collate_fn = lambda samples: torch.tensor([generator.random() for _ in samples])
    return source


DRAWING = {
    "numpy": lambda: Mapped(_Slotted(np.random.default_rng(0))),
    "philox": lambda: Mapped(_Slotted(np.random.Generator(np.random.Philox(0)))),
    "legacy": lambda: Mapped(_Slotted(np.random.RandomState(0))),
    "python": lambda: Mapped(_Slotted(random.Random(0))),
    "torch": lambda: Mapped(_Slotted(torch.Generator().manual_seed(0))),
    "unseeded": lambda: Mapped(_Slotted(np.random.default_rng())),
    "partial": lambda: Mapped(functools.partial(_draw, random.Random(0))),
    "closure": lambda: Mapped(_closed_over()),
    "global": lambda: Mapped(_from_the_module),
    "class": lambda: Mapped(_OnTheClass()),
    "lazy": lambda: Mapped(_Lazy()),
    "many": lambda: Subset(
        ConcatDataset([Mapped(_Slotted(random.Random(0)), 1) for _ in range(80)]), range(72, 80)
    ),
    "collate": lambda: _collating(random.Random(0)),
}
