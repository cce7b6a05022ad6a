"""What a worker tells the driver. The driver's listeners `match` on these."""

from collections.abc import Callable
from dataclasses import dataclass, field

from raytrain.results import Start, TrainingLine, TrialSummary, Validation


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
class StartLoaded(Event):
    start: Start


@dataclass(frozen=True)
class TrainingBegan(Event):
    """The model is loaded, and the first batch is there."""


@dataclass(frozen=True)
class StepsTrained(Event):
    line: TrainingLine


@dataclass(frozen=True)
class Validated(Event):
    step: int
    scores: Validation


@dataclass(frozen=True)
class Notice(Event):
    text: str


@dataclass(frozen=True)
class TrialEnded(Event):
    summary: TrialSummary


Listener = Callable[[Event], None]
