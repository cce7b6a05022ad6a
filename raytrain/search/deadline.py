"""The time that a sweep has used, and what still fits. Waiting for resources is no part of it."""

import math
import threading
import time
from statistics import median

from raytrain.search.state import SweepState

_SECONDS_BETWEEN_TRIALS = 15
"""Starting a trial may take this long. A longer gap is a wait for the cluster."""


class Clock:
    """It stands still until the first trial works. Trials start and end on different threads."""

    def __init__(self, state: SweepState, minutes: float | None) -> None:
        self._state, self._counted = state, state.seconds
        self._allowed = 60 * minutes if minutes else math.inf
        self._since = self._until = time.monotonic()
        self._working: set[int] = set()
        self._lock = threading.RLock()

    @property
    def seconds(self) -> float:
        with self._lock:
            return self._counted + min(time.monotonic(), self._until) - self._since

    @property
    def seconds_left(self) -> float:
        """Until the deadline, if there is one."""
        return self._allowed - self.seconds if self._state.has_deadline else math.inf

    def has_time_for(self, trainings: float) -> bool:
        """For so many whole trials, one after the other, and then the export and the test."""
        paces = [trial.pace for trial in self._state.trials if trial.pace and not trial.role]
        return self.seconds_left > (median(pace.whole * trainings + pace.ending for pace in paces) if paces else 0)

    def allows_a_trial(self, trainings: float) -> bool:
        """The first is always allowed."""
        return not self._state.trials or (self.seconds < self._allowed and self.has_time_for(trainings))

    def started(self, trial: int) -> None:
        with self._lock:
            self._counted, self._since, self._until = self.seconds, time.monotonic(), math.inf
            self._working.add(trial)

    def ended(self, trial: int) -> None:
        with self._lock:
            self._working.discard(trial)
            if not self._working:
                self._until = min(self._until, time.monotonic() + _SECONDS_BETWEEN_TRIALS)
