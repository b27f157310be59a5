"""Synthetic embeddings, and episodes drawn from them."""

import numpy as np

import torchbounds as tb

PAST, NEW = range(40), range(40, 60)


class Encoder:
    """Classes differ along every axis alike. `nuisance` is the extra noise along a few axes.

    Each class has `pool` rows to draw from, or fresh ones every time if that is None.
    """

    def __init__(self, features=24, nuisance=6.0, signal=0.8, pool=20, units=1.0, offset=0.0):
        self.random = np.random.default_rng(0)
        self.means = signal * self.random.normal(size=(60, features))
        self.axes = nuisance * np.linalg.qr(self.random.normal(size=(features, 3)))[0].T
        self.units, self.offset = units, offset
        self.pools = pool and [self._fresh(label, pool) for label in range(60)]

    def _fresh(self, label, count):
        noise = self.random.normal(size=(count, self.means.shape[1]))
        shared = self.random.normal(size=(count, 3)) @ self.axes
        return (self.means[label] + noise + shared) * self.units + self.offset

    def episodes(self, labels, count, rows=8, ways=5):
        """(episodes, ways, rows, features)"""

        def draw(label):
            if not self.pools:
                return self._fresh(label, rows)
            return self.random.choice(self.pools[label], rows, replace=False)

        chosen = [self.random.choice(labels, ways, replace=False) for _ in range(count)]
        return np.array([[draw(label) for label in some] for some in chosen])


def labels_of(episodes):
    count, ways, rows, _ = episodes.shape
    return np.tile(np.arange(ways).repeat(rows), count), np.arange(count).repeat(ways * rows)


def tasks_of(episodes):
    return tb.Tasks.from_arrays(episodes.reshape(-1, episodes.shape[-1]), *labels_of(episodes))


def fit(episodes, **options):
    return tb.fit(tasks_of(episodes), "softmax", exchangeable=True, **options)


def log_loss(fitted, episodes, shots=4, point=True):
    given, asked = episodes[:, :, :shots], episodes[:, :, shots:]
    chances = fitted.predict(tasks_of(asked), tasks_of(given), point=point).mean.numpy()
    return -np.log(chances[np.arange(len(chances)), labels_of(asked)[0]]).mean()
