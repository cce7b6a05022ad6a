"""The steps that `train`, `tune` and `check` have in common, in the order in which they take them."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from raytrain.cluster.connection import Connection
from raytrain.cluster.session import check_storage_lasts
from raytrain.data.store import LOST_LABELS, REJECTED
from raytrain.errors import UserError
from raytrain.job import Job
from raytrain.process import Interruption, catching_signals
from raytrain.reporting.page.render import write_report
from raytrain.reporting.summary import warnings_about
from raytrain.reporting.terminal import Terminal, open_terminal
from raytrain.reporting.trackers import Tracking, check_trackers_are_installed
from raytrain.results import RunResult, StoredFindings
from raytrain.storage.files import remove
from raytrain.storage.run_folder import RunFolder, read_record, write_record
from raytrain.tasks.contract import Task
from raytrain.tasks.registry import create_task
from raytrain.training.run import Run


@contextmanager
def hold_folder(job: Job, *, owns_process: bool) -> Iterator[tuple[RunFolder, Terminal, Connection]]:
    """The run's folder, which no other run may use meanwhile, the terminal with its log there, and Ray."""
    check_trackers_are_installed(job)
    check_storage_lasts(job)
    with ExitStack() as stack:
        folder = stack.enter_context(RunFolder.of(job).locked())
        terminal = stack.enter_context(open_terminal(folder.log, owns_process=owns_process))
        stack.callback(remove, folder.scratch)
        yield folder, terminal, stack.enter_context(Connection(job, folder, terminal))


def load_task(job: Job, cluster: Connection) -> Task:
    """The job's task, with its starting model within every node's reach."""
    task = create_task(job)
    if (start := task.warm_start_file) and not start.exists():
        raise UserError(f"model.warm_start.path: there is no file {start}")
    return cluster.shared(task)


def begin(command: str, run: Run, terminal: Terminal) -> None:
    """Store the job and what was found in its data, unless the folder holds a different run."""
    findings = StoredFindings(metric=run.selection_metric(), data=run.corpus.summary(), remedies=run.task.remedies)
    run.folder.begin(command, run.job, run.digests)
    run.folder.copy_findings(run.corpus.folder / REJECTED, run.corpus.folder / LOST_LABELS)
    write_record(run.folder.findings, findings)
    for line in warnings_about(findings["data"], run.folder.path):
        terminal.say(line)


@contextmanager
def supervise(
    command: str, run: Run, cluster: Connection, terminal: Terminal
) -> Iterator[tuple[Tracking, Interruption]]:
    """Ray and the trackers are up, and a first Ctrl-C waits for a checkpoint."""
    cluster.start()
    tracking = Tracking(run.job, run.folder, terminal.say, is_sweep=command == "tune")
    with closing(tracking), catching_signals() as interruption:
        yield tracking, interruption


def report(folder: RunFolder, result: RunResult, tracking: Tracking) -> RunResult:
    write_record(folder.result, result)
    tracking.conclude(result)
    write_report(folder)
    return read_record(folder.result, RunResult)


def report_again(folder: RunFolder, terminal: Terminal) -> RunResult:
    result = read_record(folder.result, RunResult)
    terminal.say("This run has already finished.")
    write_report(folder)
    return result
