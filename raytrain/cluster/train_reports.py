"""Showing a run's metrics and checkpoints to Ray Train, without making a step wait.

`ray.train.report` is a barrier of all workers, and Train takes one report at each of its polls. So a thread of each
worker makes the calls, when the leader says so. Of what comes between two polls, the latest is given.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import ray.train
from ray.train.collective import broadcast_from_rank_zero

from raytrain.events import CheckpointSaved, Event, Listener, StepsTrained, Validated
from raytrain.process import in_background
from raytrain.results import numbers_in

_SECONDS_BETWEEN_CALLS = 20
"""Train warns of a worker that waits for a minute."""


class _Reports:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._latest: dict[str, float] = {}
        self._saved: CheckpointSaved | None = None
        self._has_ended = False

    def see(self, event: Event | None) -> None:
        """None ends the reports."""
        with self._changed:
            match event:
                case StepsTrained(line):
                    self._latest |= numbers_in(line)
                case Validated(step, scores):
                    self._latest |= {"validation/step": step, **numbers_in(scores["validation"], "validation/")}
                case CheckpointSaved():
                    self._saved = event
                case None:
                    self._has_ended = True
            self._changed.notify()

    def send_all(self, *, leads: bool) -> None:
        while (is_due := broadcast_from_rank_zero(self._wait() if leads else None)) is not None:
            if is_due:
                metrics, checkpoint = self._take() if leads else ({}, None)
                ray.train.report(metrics, checkpoint, checkpoint_upload_mode=ray.train.CheckpointUploadMode.NO_UPLOAD)

    def _wait(self) -> bool | None:
        """Whether there is something to report, or None at the end."""
        with self._changed:
            self._changed.wait_for(lambda: self._latest or self._saved or self._has_ended, _SECONDS_BETWEEN_CALLS)
            return bool(self._latest or self._saved) or (None if self._has_ended else False)

    def _take(self) -> tuple[dict[str, float], ray.train.Checkpoint | None]:
        with self._changed:
            metrics, saved, self._latest, self._saved = self._latest, self._saved, {}, None
        if not saved:
            return metrics, None
        storage = ray.train.get_context().get_storage()
        path = f"{storage.experiment_fs_path}/{'/'.join(saved.path.rsplit('/', 2)[1:])}"
        return metrics | {"checkpoint_step": saved.step}, ray.train.Checkpoint(path, storage.storage_filesystem)


@contextmanager
def reporting_to_ray_train(report: Listener = lambda event: None, *, leads: bool) -> Iterator[Listener]:
    """All ranks enter together. Gives a listener that also hands each event on to `report`."""
    reports = _Reports()
    sent = in_background(lambda: reports.send_all(leads=leads), "reports")

    def listen(event: Event) -> None:
        reports.see(event)
        report(event)

    try:
        yield listen
    finally:
        reports.see(None)
    sent.result()  # Not after an error, when another worker may be gone.
