"""The time that a sweep has used. Waiting for resources is no part of it."""

import math
import threading
import time

_SECONDS_BETWEEN_TRIALS = 15
"""Starting a trial may take this long. A longer gap is a wait for the cluster."""


class Clock:
    """It stands still until the first trial works. Trials start and end on different threads."""

    def __init__(self, seconds: float) -> None:
        self._counted = seconds
        self._since = self._until = time.monotonic()
        self._working: set[int] = set()
        self._lock = threading.RLock()

    @property
    def seconds(self) -> float:
        with self._lock:
            return self._counted + min(time.monotonic(), self._until) - self._since

    def started(self, trial: int) -> None:
        with self._lock:
            self._counted, self._since, self._until = self.seconds, time.monotonic(), math.inf
            self._working.add(trial)

    def ended(self, trial: int) -> None:
        with self._lock:
            self._working.discard(trial)
            if not self._working:
                self._until = min(self._until, time.monotonic() + _SECONDS_BETWEEN_TRIALS)
