"""Controlling a live run through its folder: the driver writes its state there, and looks for a wish to stop."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from pydantic import BaseModel

from raytrain.errors import LeaseLost, StorageAway, TrainingError, UserError
from raytrain.events import Event, StepsTrained, TrainingBegan
from raytrain.process import Interruption, repeating
from raytrain.results import RunState
from raytrain.storage import migrate, outage
from raytrain.storage.files import remove
from raytrain.storage.paths import as_typed, without_retries
from raytrain.storage.run_folder import RunFolder, read_record, write_record
from raytrain.storage.timeline import Timeline

_POLL_SECONDS = 1.0
STOPPED_ON_REQUEST = "Stopped, as raytrain stop asked."


class Status(BaseModel):
    """`status.json`. A driver that is killed leaves it at `running`, so readers also look at the folder's lock."""

    command: str
    task: str
    state: RunState = "running"
    awaits: str | None = "its data to be prepared"
    error: str | None = None
    corpora: list[str] | None = None
    """The names of the prepared corpora that it reads, once they are known."""


def read_status(folder: RunFolder) -> Status:
    return read_record(folder.status, Status) if folder.status.exists() else Status(**migrate.status(folder))


class StoppedOnRequest(KeyboardInterrupt):
    """The run was stopped by `raytrain stop`, and not by a signal."""


@dataclass
class Control:
    """The driver's end. It works on a thread of its own, so slow storage holds nothing up."""

    folder: RunFolder
    status: Status
    interruption: Interruption
    timeline: Timeline
    say: Callable[[str], None]
    _written: Status | None = None
    _asked_to_stop: bool = False
    _is_away: bool = False

    @contextmanager
    def keeping_status(self) -> Iterator[None]:
        """Keeps `status.json` up to date while the block lasts, and then stores how the block ended."""
        remove(self.folder.stop)
        write_record(self.folder.status, self.status.model_dump())
        try:
            with repeating(self._poll, _POLL_SECONDS, "control"):
                yield
            self.status.state = "finished"
        except KeyboardInterrupt:
            self.status.state = "stopped"
            outage.stop_waiting()
            if self._asked_to_stop:
                raise StoppedOnRequest from None
            raise
        except BaseException as error:
            is_explained = isinstance(error, UserError | TrainingError)
            self.status.state, self.status.error = "failed", as_typed(str(error)) if is_explained else repr(error)
            raise
        finally:
            self.status.awaits = None
            write_record(self.folder.status, self.status.model_dump())

    def see(self, event: Event) -> None:
        if isinstance(event, TrainingBegan | StepsTrained):
            self.status.awaits = None

    def _poll(self) -> None:
        folder = RunFolder(without_retries(self.folder.path))
        try:
            if (status := self.status.model_copy()) != self._written:
                write_record(folder.status, status.model_dump())
                self._written = status
            if folder.stop.exists() and not self._asked_to_stop:
                self._asked_to_stop = True
                self.interruption.ask()
        except StorageAway:
            if not self._is_away:
                self.say("Warning: the storage does not answer. Training goes on, and is saved when it does.")
            self._is_away = True
        except (OSError, LeaseLost):  # The run's own next write reports it.
            return
        else:
            if self._is_away:
                self.say("The storage answers again.")
            self._is_away = False
