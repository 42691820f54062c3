import itertools

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, RandomSampler

import qatkit
from qatkit.run.engine import engine_of
from qatkit.tuning.training.batch_stream import BatchStream

ROWS = 200


class Rows:
    """Each row holds its own number."""

    def __init__(self, noise=0.0, keyed=False):
        self.noise, self.keyed = noise, keyed

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        x = index + self.noise * torch.rand(4)
        return {"input": x, "label": index} if self.keyed else (x, index)


class Wrapped:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)


def feed_of(batches):
    return BatchStream(engine_of(qatkit.prepare(nn.Linear(4, 4), torch.ones(1, 4))), batches, holds_back=True)


def numbers(batches):
    return {int(row[0]) for batch in batches for row in batch.inputs.args[0]}


def drawn(rows):
    return RandomSampler(rows, replacement=True)


SOURCES = {
    "list": lambda: list(DataLoader(Rows(), 2)),
    "generator": lambda: iter(list(DataLoader(Rows(), 100))),
    "in order": lambda: DataLoader(Rows(), 2),
    "shuffled": lambda: DataLoader(Rows(), 7, shuffle=True),
    "shuffled batches": lambda: DataLoader(list(DataLoader(Rows(), 8)), None, shuffle=True),
    "augmented": lambda: DataLoader(Rows(0.5, keyed=True), 2, shuffle=True),
    "drawn and augmented": lambda: DataLoader(Rows(0.5), 16, sampler=drawn(Rows())),
    "wrapped": lambda: Wrapped(DataLoader(Rows(keyed=True), 16, shuffle=True)),
    "wrapped and augmented": lambda: Wrapped(DataLoader(Rows(0.5), 2, shuffle=True)),
    "epochs in one stream": lambda: (batch for _ in range(9) for batch in DataLoader(Rows(), 16, shuffle=True)),
}


@pytest.mark.parametrize("source", SOURCES)
def test_rows_that_are_held_back_are_never_trained_on_and_all_others_are(source):
    stream = feed_of(SOURCES[source]())
    trained, held = list(itertools.islice(stream, 300)), numbers(stream.held)
    assert len(trained) == 300 and 0 < len(held) <= ROWS / 2 and numbers(trained) == set(range(ROWS)) - held
    for inputs, whole in trained:
        assert torch.equal(inputs.args[0][:, 0].long(), whole["label"] if isinstance(whole, dict) else whole[1])


def test_a_data_loader_goes_on_augmenting_in_batches_of_its_size():
    trained = list(itertools.islice(feed_of(DataLoader(Rows(0.5), 20, shuffle=True)), 30))
    rows = torch.cat([batch.inputs.args[0] for batch in trained])
    assert len(rows) == 600 and len(rows.unique(dim=0)) > 2 * ROWS


def test_copies_of_one_batch_serve_for_both():
    stream = feed_of([torch.rand(3, 4)] * 12)
    assert len(stream.sample) == 12 and len(stream.held) == 1


def test_sequences_along_the_first_axis_stay_whole():
    batches = [torch.cat([torch.ones(1, 4), torch.rand(5, 4)]) for _ in range(4)]
    assert torch.equal(torch.cat([batch.whole for batch in feed_of(batches).sample]), torch.cat(batches[1:]))
