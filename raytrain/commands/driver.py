"""What `train` and `tune` hold from start to end: the run's folder, its log, its status and a connection to Ray."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from raytrain.cluster.connection import Connection
from raytrain.cluster.session import HOLDS_ITS_FOLDER, SUBMITTED, check_storage_lasts
from raytrain.errors import UserError
from raytrain.job import Job
from raytrain.process import catching_signals
from raytrain.reporting.terminal import Terminal, open_terminal
from raytrain.reporting.trackers import check_trackers_are_installed
from raytrain.storage.control import Control, Status
from raytrain.storage.files import remove
from raytrain.storage.ownership import check_is_own, foreign_names
from raytrain.storage.paths import in_ray_job
from raytrain.storage.run_folder import RunFolder
from raytrain.storage.timeline import Timeline
from raytrain.training.failures import explaining_full_disk


@contextmanager
def hold_folder(
    command: str, job: Job, *, owns_process: bool
) -> Iterator[tuple[RunFolder, Terminal, Control, Connection]]:
    """No other run may use the folder while the block lasts."""
    timeline = Timeline(from_process_start=owns_process)
    check_trackers_are_installed(job)
    check_storage_lasts(job)
    with explaining_full_disk(RunFolder.of(job)), ExitStack() as stack:
        interruption = stack.enter_context(catching_signals())
        folder = stack.enter_context(_locked_and_tidied(RunFolder.of(job), job.storage_timeout))
        if os.environ.get(SUBMITTED):
            print(HOLDS_ITS_FOLDER, flush=True)
        terminal = stack.enter_context(open_terminal(folder, owns_process=owns_process))
        status = Status(command=command, task=job.task)
        stack.callback(
            lambda: terminal.record(f"Error: {status.error}" if status.error else f"The run has {status.state}.")
        )
        control = Control(folder, status, interruption, timeline, terminal.say)
        stack.enter_context(control.keeping_status())
        yield folder, terminal, control, stack.enter_context(Connection(job, folder, terminal))


@contextmanager
def _locked_and_tidied(folder: RunFolder, timeout: float) -> Iterator[RunFolder]:
    """A job that is refused before it begins leaves no folder, unless it was submitted: then the folder tells why."""
    check_is_own(folder)
    is_new, held = not (folder.path.exists() or in_ray_job()), None
    try:
        with folder.locked(timeout) as held:
            yield held
    except UserError:
        if is_new and held and not (folder.identity.exists() or foreign_names(folder)):
            remove(folder.path)
        raise
