"""What a worker tells the driver. The driver's listeners `match` on these, and so may a caller's callbacks."""

from collections.abc import Callable
from dataclasses import dataclass, field

from raytrain.results import Start, TrainingLine, TrialSummary, Validation

__all__ = ["CheckpointSaved", "Event", "Notice", "StepsTrained", "TrainingBegan", "TrialEnded", "Validated"]


@dataclass(frozen=True)
class Event:
    trial: int | None = field(default=None, kw_only=True)
    """In a sweep, the number of the trial that it comes from."""


@dataclass(frozen=True)
class WorkersStarted(Event):
    nodes: list[str]
    resumed_step: int
    reservation: object = None
    """Ray's handle on the resources that the workers hold."""


@dataclass(frozen=True)
class TrialStarted(Event):
    """It has its resources, and begins to work."""


@dataclass(frozen=True)
class StartLoaded(Event):
    start: Start


@dataclass(frozen=True)
class TrainingBegan(Event):
    """The model is loaded, and the first batch is there."""


@dataclass(frozen=True)
class PoolTookOver(Event):
    """One worker's batches now come from its collators."""


@dataclass(frozen=True)
class StepsTrained(Event):
    line: TrainingLine


@dataclass(frozen=True)
class Validated(Event):
    step: int
    scores: Validation


@dataclass(frozen=True)
class CheckpointSaved(Event):
    step: int
    path: str


@dataclass(frozen=True)
class Notice(Event):
    text: str


@dataclass(frozen=True)
class TrialEnded(Event):
    summary: TrialSummary


Listener = Callable[[Event], None]


class DataWait:
    """Notices when workers wait for their collators for more than a tenth of the time, three lines in a row."""

    def __init__(self) -> None:
        self._lines = self._pools_starting = 0

    def begins_with(self, event: Event) -> bool:
        """It is given every event, and is true once at most."""
        match event:
            case WorkersStarted(nodes):
                self._pools_starting = len(nodes)
            case PoolTookOver():
                self._pools_starting -= 1
            case StepsTrained(line) if self._lines < 3 and not self._pools_starting:
                self._lines = self._lines + 1 if line["reader_wait_seconds"] > line["step_seconds"] / 10 else 0
                return self._lines == 3
        return False
