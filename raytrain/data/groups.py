"""The rows of a split that share an input, such as a query's candidates, and a plan whose steps take them whole."""

from functools import lru_cache

import numpy as np

from raytrain.data.duplicates import read_hashes
from raytrain.data.plan import Plan
from raytrain.data.store import Corpus, Ids


class Groups:
    """They are numbered in the order of their inputs' hashes. This holds up to 24 bytes for each row."""

    def __init__(self, corpus: Corpus, split: str) -> None:
        shards = corpus.splits[split].shards
        hashes = np.concatenate([read_hashes(corpus.folder / shard.name)["hash"] for shard in shards])
        self._ids = np.argsort(hashes, kind="stable")
        _, self._starts, self.sizes = np.unique(hashes[self._ids], return_index=True, return_counts=True)

    def rows_of(self, groups: Ids) -> Ids:
        starts, sizes = self._starts[groups], self.sizes[groups]
        return np.concatenate([self._ids[start : start + size] for start, size in zip(starts, sizes, strict=True)])

    def sample(self, rows: int) -> Ids:
        """Returns at least so many rows, in order, of whole groups."""
        return np.sort(self.rows_of(np.arange(np.searchsorted(np.cumsum(self.sizes), rows) + 1)))


class GroupedPlan(Plan):
    """A step has about `batch_size` rows, and at least one group. Every epoch has the same number of steps."""

    def __init__(self, groups: Groups, batch_size: int, seed: int) -> None:
        super().__init__([int(groups.sizes.sum())], batch_size, seed)
        self._groups = groups
        self._steps = lru_cache(2)(self._deal_groups)
        self.steps_per_epoch = min(self.steps_per_epoch, len(groups.sizes))

    def rows_of(self, step: int) -> Ids:
        epoch, batch = divmod(step - 1, self.steps_per_epoch)
        order, bounds = self._steps(epoch)
        return self._groups.rows_of(order[bounds[batch] : bounds[batch + 1]])

    def _deal_groups(self, epoch: int) -> tuple[Ids, Ids]:
        sizes, steps = self._groups.sizes, np.arange(1, self.steps_per_epoch + 1)
        order = np.random.RandomState([self._seed, epoch]).permutation(len(sizes))
        ends = np.searchsorted(np.cumsum(sizes[order]), steps * self._rows // len(steps)) + 1
        # Each step takes one group, and as many of the spare ones as bring it to its share of the rows.
        spare = np.maximum.accumulate((ends - steps).clip(0, len(sizes) - len(steps)))
        return order, np.append(0, steps + spare)
