"""Scores for each value of a column, for `evaluate --by`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np
import orjson

from raytrain.data.records import spelling, value_at
from raytrain.data.store import SplitReader
from raytrain.errors import UserError, did_you_mean
from raytrain.inference.labelled import SPLIT
from raytrain.results import Slice, numbers_in
from raytrain.tasks.outcome import Outcome
from raytrain.training.run import Run
from raytrain.training.tally import Sample, Tally, intervals, is_labelled

_MOST_SLICES = 200
_ROWS_AT_ONCE = 4096


class Slices:
    """A row whose column holds a list counts for each of its values."""

    def __init__(self, run: Run, column: str) -> None:
        """Reads the column at once, so that a wrong one is refused before the model runs."""
        self._run = run
        self._of_row: list[list[str | None]] = []
        self._samples = defaultdict[str | None, Sample](Sample)
        self._rows = defaultdict[str | None, int](int)
        reader, rows = SplitReader(run.corpus, SPLIT), run.corpus.splits[SPLIT].rows
        names, seen = set[str](), dict[str | None, str | None]()
        for start in range(0, rows, _ROWS_AT_ONCE):
            for record in map(orjson.loads, reader.records(np.arange(start, min(start + _ROWS_AT_ONCE, rows)))):
                names.update(record)
                given = value_at(record, column)
                values = dict.fromkeys(
                    spelling(each) or None for each in (given if isinstance(given, list) else [given])
                )
                self._of_row.append([seen.setdefault(value, value) for value in values or [None]])
            if len(seen) > _MOST_SLICES:
                raise UserError(f"--by: '{column}' has more than {_MOST_SLICES} different values")
        if not any(seen):
            hint = "" if column in names else f"; {did_you_mean(column, names)}"
            raise UserError(f"--by: no row has a value in '{column}'{hint}")

    def see(self, outcomes: Mapping[int, Outcome]) -> None:
        for row, outcome in outcomes.items():
            for value in self._of_row[row] if is_labelled(outcome) else ():
                self._samples[value].add(outcome)
                self._rows[value] += 1

    def scored(self) -> Iterator[Slice]:
        """The largest first."""
        task, labels = self._run.task, self._run.corpus.splits[SPLIT].labels
        metric = self._run.main_score()

        def main_score(tally: Tally) -> dict[str, float]:
            return {name: score for name, score in tally.scores(task, labels).items() if name == metric}

        for value in sorted(self._rows, key=lambda value: (-self._rows[value], value or "")):
            sample = self._samples[value]
            scores = {"rows": self._rows[value], **numbers_in(sample.tally().scores(task, labels))}
            yield Slice(value=value, scores=scores, intervals=intervals(sample, main_score))
