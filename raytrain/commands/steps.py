"""What `train` and `tune` do alike, before and after their own work."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from itertools import chain, starmap
from pathlib import Path
from typing import Any, TypeVar

from raytrain.cluster.bundle import fleeting_storage
from raytrain.cluster.nodes import Cluster, look_at_cluster
from raytrain.cluster.session import cluster_is_given, connected, in_temporary_job_folder
from raytrain.cluster.sharing import check_storage_is_shared, every_node_sees, share_model
from raytrain.cluster.signals import Interruption, catching_signals
from raytrain.cluster.waiting import once_there_is_room
from raytrain.data.passes import measure
from raytrain.data.prepare import prepare
from raytrain.data.sources import split_files
from raytrain.data.store import LOSSES, REJECTED
from raytrain.errors import UserError
from raytrain.job import Job
from raytrain.reporting.data_summary import warnings_about
from raytrain.reporting.page.render import write_report
from raytrain.reporting.terminal import Terminal, output_sent_to
from raytrain.reporting.trackers.tracking import Tracking, check_trackers_are_installed
from raytrain.storage.files import read_json, remove, write_json
from raytrain.storage.run_folder import FORMAT, RunFolder
from raytrain.tasks.registry import create_task
from raytrain.training.run import Run
from raytrain.training.strategies.zero_config import check_deepspeed_is_installed, with_deepspeed_checked

_T = TypeVar("_T")


class Launch:
    """A command's hold on its folder, its terminal and Ray."""

    def __init__(self, job: Job, folder: RunFolder, terminal: Terminal, stack: ExitStack) -> None:
        self.terminal = terminal
        self._job = job
        self._folder = folder
        self._stack = stack
        self._checked_nodes: set[str] = set()
        self._on_cluster = False
        if cluster_is_given():
            self.connect()
            cluster = look_at_cluster()
            self._on_cluster = not cluster.embedded
            self._check_new_nodes(cluster)

    def connect(self) -> None:
        """An embedded Ray starts only when it is needed, so that a fault in a small corpus is told at once."""
        self._stack.enter_context(connected())

    def bind(self, job: Job) -> Run:
        """The job with its corpus prepared and its model within every node's reach."""
        task = create_task(job)
        if self._on_cluster and isinstance(task.model_folder, Path):
            task.signature()  # So that an error names the user's folder, and nothing is copied in vain.
            task.model_folder = share_model(task.model_folder, self._folder.path.parent)
        if (start := task.warm_start_file) and not start.exists():
            raise UserError(f"model.warm_start.path: there is no file {start}")
        if self._on_cluster and isinstance(start, Path):
            task.warm_start_file = share_model(start, self._folder.path.parent) / start.name

        def parallel_map(function: Callable[..., Any], calls: Sequence[tuple[Any, ...]]) -> Iterable[Any]:
            # Ray Data is slow to import, and `check` may not need it.
            from raytrain.cluster.ray_data import starmap_on_ray

            self.connect()
            if self._on_cluster:
                has_cores = any(offer.get("CPU") for offer in look_at_cluster().total.values())
                files = [file for _, file in chain.from_iterable(split_files(job).values())]
                if not has_cores or (function is not measure and not every_node_sees(files)):
                    return starmap(function, calls)
            return starmap_on_ray(function, calls)

        return Run(task, prepare(job, task, self._folder.cache, parallel_map), self._folder, workers=1, on_gpu=False)

    def wait_for(self, place: Callable[[Cluster], _T], *, after_loss: bool = False) -> _T:
        def checked(cluster: Cluster) -> _T:
            placed = place(cluster)
            has_gpus = any(offer.get("GPU") for offer in cluster.total.values())
            if self._on_cluster and self._job.scaling.device == "auto" and not (has_gpus or after_loss):
                self.terminal.say("Warning: the cluster has no GPU. Set scaling.device to gpu to insist, or to cpu.")
            self._check_new_nodes(cluster)
            return placed

        return once_there_is_room(checked, self._job.scaling.timeout, self.terminal.say, after_loss=after_loss)

    def _check_new_nodes(self, cluster: Cluster) -> None:
        if self._on_cluster and not self._checked_nodes.issuperset(cluster.total):
            check_storage_is_shared(self._folder.path)
            self._checked_nodes.update(cluster.total)


Work = Callable[[Run, Launch, Interruption, Tracking], dict[str, Any]]


def launch(command: str, job: Job, work: Work, check: Callable[[Run], object]) -> dict[str, Any]:
    check_deepspeed_is_installed(job)
    check_trackers_are_installed(job)
    job, folder = with_deepspeed_checked(job), RunFolder.of(job)
    if isinstance(folder.path, Path) and in_temporary_job_folder(folder.path):
        raise fleeting_storage(job)
    with folder.locked(), output_sent_to(folder.log) as terminal, ExitStack() as stack:
        launched = Launch(job, folder, terminal, stack)
        run = launched.bind(job)
        check(run)
        corpus = run.corpus
        folder.begin(command, job, run.digests)
        folder.copy_findings(corpus.folder / REJECTED, corpus.folder / LOSSES)
        findings = {"metric": run.selection_metric(), "data": corpus.counts(), "remedies": run.task.remedies}
        write_json(folder.findings, {"format": FORMAT, **findings})
        for line in warnings_about(corpus.counts(), folder.path):
            terminal.say(line)
        if folder.result.exists():
            terminal.say("This run has already finished.")
        else:
            stack.callback(remove, folder.scratch)
            launched.connect()
            tracking = stack.enter_context(closing(Tracking(job, folder, terminal.say, is_sweep=command == "tune")))
            with catching_signals() as interruption:  # After `ray.init`, which sets a handler of its own.
                result = work(run, launched, interruption, tracking)
                write_json(folder.result, result)
            tracking.conclude(result)
        write_report(folder)
    return dict(read_json(folder.result))
