"""How far a score would move on another sample of as many rows."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from raytrain.tasks.outcome import Counts, Outcome

_Name = TypeVar("_Name")
_QUANTILES = (0.025, 0.975)
_MOST_RESAMPLES, _LEAST_RESAMPLES, _ROWS_DRAWN = 1000, 200, 5_000_000


class Bootstrap:
    """Keeps each row's counts, as a sparse matrix."""

    def __init__(self) -> None:
        self._columns: dict[tuple[str, ...], int] = {}
        self._cells = array("q")
        self._rows = 0

    def see(self, outcomes: Mapping[int, Outcome]) -> None:
        for outcome in outcomes.values():
            self.add(outcome.counts)

    def add(self, counts: Counts) -> None:
        if counts:
            for key, count in counts.items():
                self._cells.extend((self._rows, self._columns.setdefault(key, len(self._columns)), count))
            self._rows += 1

    def intervals(self, score: Callable[[Counts], Mapping[_Name, float]]) -> dict[_Name, list[float]]:
        """The central 95% of each score, over rows drawn with replacement."""
        rows, columns, counts = np.frombuffer(self._cells, np.int64).reshape(-1, 3).T
        random, scores = np.random.default_rng(0), defaultdict(list)
        for _ in range(min(max(_ROWS_DRAWN // self._rows, _LEAST_RESAMPLES), _MOST_RESAMPLES)):
            drawn = np.bincount(random.integers(self._rows, size=self._rows), minlength=self._rows)
            totals = np.bincount(columns, drawn[rows] * counts).astype(np.int64).tolist()
            resampled = Counts({key: total for key, total in zip(self._columns, totals, strict=True) if total})
            for name, value in score(resampled).items():
                scores[name].append(value)
        return {name: np.quantile(values, _QUANTILES).tolist() for name, values in scores.items()}


def paired_intervals(
    before: Sequence[Counts],
    after: Sequence[Counts],
    score_before: Callable[[Counts], Mapping[_Name, float]],
    score_after: Callable[[Counts], Mapping[_Name, float]],
) -> dict[_Name, list[float]]:
    """The central 95% of each score's gain, for two models' counts on the same rows. Both get the same draws."""
    bootstrap, sides = Bootstrap(), ("before", "after")
    for row in zip(before, after, strict=True):
        bootstrap.add(Counts({(side, *key): own[key] for side, own in zip(sides, row, strict=True) for key in own}))

    def gains(both: Counts) -> dict[_Name, float]:
        first, second = (Counts({key[1:]: count for key, count in both.items() if key[0] == side}) for side in sides)
        old, new = score_before(first), score_after(second)
        return {name: new[name] - old[name] for name in new if name in old}

    return bootstrap.intervals(gains)
