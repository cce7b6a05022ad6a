"""How long a run's work takes, measured as it goes, and how many more steps a deadline leaves it."""

import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean

from raytrain.data.sources import CORPUS
from raytrain.results import Pace
from raytrain.training.run import Run

_RECENT_STEPS = 16
_FORWARD_SHARE = 0.35
"""Until an evaluation has been timed, a scored token is taken to cost this share of a trained one."""
_LOADS_AT_THE_END = 4
"""The export, the average and the test each write or load the model."""
_SECONDS_FOR_THE_REPORT = 5
_SECONDS_OF_GRACE = 2
"""Taken from the report's, for a run that all but fits."""
_COOLING_SHARE = 0.25
"""A run that must end early lowers its rates over this share of the steps that it has taken."""


class Stopwatch:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._steps: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._timed = 0
        self.start = 0.0
        self._evaluation: float | None = None
        self._tokens = {
            name: sum(length * rows for length, rows in split.findings.lengths.items())
            for name, split in run.corpus.splits.items()
        }
        searched = self._tokens.pop(CORPUS, 0)
        for name in self._tokens.keys() - {"train"}:
            self._tokens[name] += searched * run.task.searches(run.corpus.splits[name].labels)
        validation = run.corpus.splits.get("validation")
        self._scored = min((run.job.train.eval_rows or math.inf) / validation.rows, 1) if validation else 1

    @contextmanager
    def stepping(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._timed += 1
        if self._timed == 2:  # The first step also allocates, and on a GPU compiles.
            self._steps.clear()
        self._steps.append(time.perf_counter() - began)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._evaluation = (time.perf_counter() - began) / self._scored

    def pace(self) -> Pace | None:
        """None before the first step."""
        if not self._steps:
            return None
        run, tokens, step = self._run, self._tokens, fmean(self._steps)
        validation = sum(count for name, count in tokens.items() if name.startswith("validation"))
        per_token = _FORWARD_SHARE * step * run.plan.steps_per_epoch / tokens["train"]
        per_token = per_token if self._evaluation is None else self._evaluation / validation
        evaluation, every = per_token * validation, run.job.train.eval_every
        evaluations = math.ceil(run.steps / (every if isinstance(every, int) else run.plan.steps_per_epoch))
        # The average and the export are each scored on validation.
        ending = 2 * evaluation + per_token * tokens.get("test", 0) + _LOADS_AT_THE_END * self.start
        return Pace(
            start=self.start,
            step=step,
            evaluation=evaluation,
            ending=ending + _SECONDS_FOR_THE_REPORT,
            whole=2 * self.start + step * run.steps + evaluation * self._scored * evaluations,
        )

    def seconds_to_score(self, rows: int) -> float:
        """A guess from the steps alone."""
        return _FORWARD_SHARE * fmean(self._steps) * rows / self._run.job.train.batch_size

    def steps_after(self, step: int, seconds: float) -> int:
        """How many steps can follow this one, if the run is to be scored, saved, exported and tested in time."""
        planned = self._run.steps - step
        if math.isinf(seconds) or self._timed < 2 or not (pace := self.pace()):
            return planned
        spare = seconds - pace.ending - pace.start - pace.evaluation * self._scored - pace.step
        return planned if planned * pace.step <= spare + _SECONDS_OF_GRACE else max(int(spare / pace.step), 0)


def cooling_factor(step: int, following: int) -> float:
    """Multiplies the rates of a run that has only so many `following` steps. At its peak rates a model is noisy."""
    return min((following + 1) / (_COOLING_SHARE * step), 1)
