"""The forms that data may take, and copies of an example, which never count as new."""

import collections
import random
import types

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils import data as loading
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset, default_collate

import torchbounds as tb
from tests.nn.training import Calls
from torchbounds.nn import Stochastic, certify_risk, examples

X = torch.randn(60, 3, generator=torch.Generator().manual_seed(0))
X[:, 0] += X[:, 0].sign()  # so that a little noise changes no prediction
Y = (X[:, 0] + 2 * X[:, 1] > 0).long()
ROWS, WRONG = TensorDataset(X, Y), (X[:, 0] > 0) != Y
ERROR = WRONG.sum().item() / 60


def sign_of_the_first(call=lambda self, x: self.layer(x), kind=Calls):
    """Its draws are too narrow to change a prediction, and its KL is 0."""
    layer = nn.Linear(3, 1, bias=False)
    layer.weight.data = torch.tensor([[1.0, 0.0, 0.0]])
    return Stochastic(kind(call, layer=layer), tb.Gaussian(1e-6))


def certified(data, model=None, **options):
    return certify_risk(model or sign_of_the_first(), data, passes=4, **options)


def bound(error, count, rows):
    return pytest.approx(tb.risk_bound(error, 0.0, count, samples=4 * rows).item())


class Augmented(loading.Dataset):
    def __init__(self, noise, times=1):
        self.noise, self.times = noise, times

    def __len__(self):
        return 60 * self.times

    def __getitem__(self, index):
        return X[index % 60] + 0.01 * float(self.noise()), Y[index % 60]


class Stream(loading.IterableDataset):
    def __init__(self, times=1):
        self.times = times

    def __iter__(self):
        return iter(list(ROWS) * self.times)


def noisy(items):
    x, y = default_collate(items)
    return x + 0.01 * torch.randn_like(x), y


def three_views(items):
    return noisy(items * 3)


COPIES = {
    "tensors": lambda: (X.repeat(5, 1), Y.repeat(5)),
    "datasets": lambda: DataLoader(
        ConcatDataset([TensorDataset(X, Y) for _ in range(5)]), 32, True
    ),
    "a stream": lambda: DataLoader(Stream(5), 32),
    "torch's noise": lambda: DataLoader(Augmented(lambda: torch.randn(()), 5), 32, True),
    "NumPy's noise": lambda: DataLoader(Augmented(np.random.rand, 5), 32, True),
    "Python's noise": lambda: DataLoader(Augmented(random.random, 5), 32, True),
    "noise in the collation": lambda: DataLoader(list(ROWS) * 5, 32, True, collate_fn=noisy),
    "workers": lambda: DataLoader(list(ROWS) * 5, 32, True, collate_fn=noisy, num_workers=1),
    "whole batches": lambda: DataLoader([(X, Y)] * 5, None),
}


@pytest.mark.parametrize("name", COPIES)
def test_copies_count_once(name):
    found = certified(COPIES[name]())
    assert (found.examples, found.copies, found.empirical) == (60, 240, ERROR)
    assert found.risk == bound(ERROR, 60, 60)
    assert "240 rows equal an earlier one" in str(found)


def test_equal_rows_are_bounded_both_as_copies_and_as_chance():
    def with_more_of(rows):
        return torch.cat([X, rows.repeat(200, 1)]), torch.cat(
            [Y, Y[(rows == X).all(1)].repeat(200)]
        )

    # As copies, an easy row would hide the errors. By chance, a hard row is as common as it seems.
    assert certified(with_more_of(X[~WRONG][0])).risk == bound(ERROR, 60, 60)
    assert certified(with_more_of(X[WRONG][0])).risk == bound((60 * ERROR + 200) / 260, 60, 260)
    found = certified(with_more_of(X[~WRONG][0]), independent_rows=True)
    assert (found.examples, found.risk) == (260, bound(60 * ERROR / 260, 260, 260))


def test_a_few_equal_rows_cost_little_and_another_label_makes_another_example():
    found = certified((torch.cat([X, X[:3]]), torch.cat([Y, Y[:2], 1 - Y[2:3]])))
    assert (found.examples, found.copies) == (61, 2)
    assert found.risk == pytest.approx(certified((X, Y)).risk, abs=0.03)


def by_batches(dataset, **options):
    sampler = loading.BatchSampler(loading.RandomSampler(dataset), 16, False)
    return DataLoader(dataset, None, sampler=sampler, **options)


def doubled(batch):
    return torch.cat([batch[0], batch[0] + 0.01]), batch[1].repeat(2)


class Twice(DataLoader):
    def __iter__(self):
        for x, y in super().__iter__():
            yield from [(x, y), (x + 0.01, y)]


own_noise = Augmented(np.random.default_rng(0).random)
REPEATING = {
    "replacement": lambda: DataLoader(ROWS, 8, sampler=loading.RandomSampler(ROWS, True, 2)),
    "too many": lambda: DataLoader(ROWS, 8, sampler=loading.RandomSampler(ROWS, num_samples=61)),
    "weights": lambda: DataLoader(ROWS, sampler=loading.WeightedRandomSampler(Y + 1, 9, False)),
    "a subset": lambda: DataLoader(Subset(own_noise, torch.tensor([0, 59, -1])), 8),
    "overlap": lambda: DataLoader(Subset(own_noise, range(31)) + Subset(own_noise, range(30, 60))),
    "a nest": lambda: DataLoader(Subset(ROWS + own_noise + own_noise, [1, 61, 121])),
    "a subclass": lambda: Twice(ROWS, 10),
    "views": lambda: DataLoader(ROWS, 8, collate_fn=three_views),
    "views of a stream": lambda: DataLoader(Stream(), 8, collate_fn=three_views),
    "views of whole batches": lambda: DataLoader([(X, Y)], None, collate_fn=doubled),
}


@pytest.mark.parametrize("name", REPEATING)
def test_a_loader_that_is_built_to_repeat_is_refused(name):
    with pytest.raises(ValueError, match="the loader repeats"):
        certified(REPEATING[name](), independent_rows=True)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_workers_could_each_give_the_whole_of_a_stream():
    with pytest.raises(ValueError, match="each worker"):
        certified(DataLoader(Stream(), num_workers=2))


FRAME = pd.DataFrame(X.numpy(), columns=list("abc"), index=range(100, 40, -1))
HONEST = {
    "a split put together": lambda: DataLoader(
        ConcatDataset(loading.random_split(ROWS, [20, 40])), 7
    ),
    "one augmented view": lambda: DataLoader(Augmented(random.random), 7, True),
    "a stream": lambda: DataLoader(Stream(), 7),
    "whole batches": lambda: by_batches(ROWS),
    "items that fail": lambda: DataLoader(
        [*ROWS, None, None],
        7,
        True,
        collate_fn=lambda items: default_collate(list(filter(None, items))),
    ),
    "dictionaries": lambda: DataLoader([{"x": x, "label": y} for x, y in ROWS], 7),
    "a frame": lambda: (FRAME, pd.Series(Y.numpy(), FRAME.index)),
    "mixed columns": lambda: (
        FRAME.assign(b=True, c=1).astype({"c": "Int64"}),
        pd.Series(Y.numpy() > 0),
    ),
    "categories": lambda: (FRAME, pd.Series(Y.numpy(), dtype="category")),
    "reversed arrays": lambda: (X.numpy()[::-1], Y.numpy()[::-1]),
    "lists": lambda: (X.tolist(), Y.tolist()),
}


@pytest.mark.parametrize("name", HONEST)
def test_honest_data_count_in_full(name):
    found = certified(HONEST[name]())
    assert (found.examples, found.copies, found.risk) == (60, 0, bound(ERROR, 60, 60))


def test_large_data_go_to_the_device_in_parts(monkeypatch):
    monkeypatch.setattr(examples, "_MOST_NUMBERS", 21)
    assert certified((X.repeat(2, 1), Y.repeat(2))).risk == bound(ERROR, 60, 60)


def test_a_stream_that_can_be_read_once_needs_its_passes():
    class Once(loading.IterableDataset):
        def __init__(self):
            self.rows = iter(list(ROWS))

        def __iter__(self):
            return self.rows

    assert certified(DataLoader(Once(), 7)).examples == 60
    with pytest.raises(ValueError, match="give `passes`"):
        certify_risk(sign_of_the_first(), DataLoader(Once(), 7))


def test_a_frame_of_whole_numbers_is_measurements_or_tokens():
    frame = pd.DataFrame((100 * X).long().numpy())
    assert certified((frame, Y)).empirical == ERROR
    table = nn.Embedding.from_pretrained(torch.tensor([[-1.0], [1.0]]), freeze=False)
    tokens = pd.Series((X[:, 0] > 0).long().numpy())
    assert certified((tokens, Y), Stochastic(table, tb.Gaussian(1e-6))).empirical == ERROR


class Masked(Calls):
    def forward(self, values, mask=None):
        return self.call(self, values * mask)


class Whole(Calls):
    def forward(self, batch):
        return self.call(self, batch)


MASK = torch.ones(60, 3)
CALLS = {
    "keywords": (Masked, None, ({"mask": MASK, "values": X}, Y)),
    "any mapping": (Masked, None, collections.UserDict(values=X.numpy(), mask=MASK, labels=Y)),
    "by position": (Masked, None, DataLoader(TensorDataset(X, MASK, Y), 7)),
    "a tuple": (Masked, None, ((X, MASK), Y)),
    "a whole dictionary": (Whole, lambda x: x["a"] * x["b"], ({"a": X, "b": MASK}, Y)),
    "a dictionary of one": (Whole, lambda x: x["image"], {"image": X, "target": Y}),
    "its only entry": (Whole, None, {"image": X, "target": Y}),
}


@pytest.mark.parametrize("name", CALLS)
def test_inputs_go_where_forward_takes_them(name):
    kind, first, data = CALLS[name]
    model = sign_of_the_first(lambda self, x: self.layer(first(x) if first else x), kind)
    assert certified(data, model).empirical == ERROR


@pytest.mark.parametrize(
    "wrap",
    [lambda s: types.SimpleNamespace(logits=s, loss=None), lambda s: {"logits": s}, lambda s: (s,)],
)
def test_outputs_that_hold_the_scores(wrap):
    model = sign_of_the_first(lambda self, x: wrap(self.layer(x)))
    assert certified((X, Y), model).empirical == ERROR


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"values": X, "mask": MASK}, "labels under just one of"),
        ({"values": X, "msk": MASK, "y": Y}, "takes values, mask; got values, msk"),
        ((X, MASK, MASK, Y), "got 3 inputs"),
        (({"values": X, "mask": MASK[:5]}, Y), "one label for each row"),
        ({"values": ["a text"] * 60, "y": Y}, "values must be a real number"),
        ((FRAME.assign(c="text"), Y), "column 'c'"),
        ((FRAME, pd.Series(["cat"] * 60)), "y must hold real numbers"),
        ((FRAME, pd.Series(Y.numpy(), FRAME.index).sort_index()), "different orders"),
    ],
)
def test_what_is_ambiguous_or_no_number_is_named(data, message):
    with pytest.raises(ValueError, match=message):
        certified(data, sign_of_the_first(kind=Masked))


def test_an_output_with_two_candidates_is_refused():
    with pytest.raises(ValueError, match="has them as `logits`; it gave a tuple"):
        certified((X, Y), sign_of_the_first(lambda self, x: (x, self.layer(x))))
