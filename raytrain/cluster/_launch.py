"""What `train` and `tune` do alike, before and after their own work."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from raytrain._files import read_json, write_json
from raytrain._run_folder import RunFolder
from raytrain.cluster._data import starmap_on_ray
from raytrain.cluster._resources import Placement, live_nodes, place
from raytrain.cluster._session import connected
from raytrain.data._prepare import prepare
from raytrain.data._store import LOSSES, REJECTED
from raytrain.job import Job
from raytrain.reporting._terminal import Terminal, output_sent_to
from raytrain.tasks._registry import create_task
from raytrain.training._run import Run
from raytrain.training.strategies._deepspeed_config import with_deepspeed_checked

Work = Callable[[Run, Placement, Terminal], dict[str, Any]]


def launch(command: str, job: Job, work: Work, check: Callable[[Run], object] = Run.selection_metric) -> dict[str, Any]:
    job = with_deepspeed_checked(job)
    if (local := Path(job.model.name).expanduser()).is_dir():  # Ray's workers have a working folder of their own.
        job = job.replace({"model.name": local.absolute()})
    folder, task = RunFolder.of(job), create_task(job)
    with folder.locked(), output_sent_to(folder.log) as terminal, ExitStack() as connection:

        def parallel_map(*arguments: Any) -> Any:
            connection.enter_context(connected())
            return starmap_on_ray(*arguments)

        # Ray starts only when it is needed, so that a fault in a small corpus is told at once.
        corpus = prepare(job.data, task, folder.cache, parallel_map)
        check(Run(task, corpus, folder, workers=1, on_gpu=False))
        folder.begin(command, job, {name: split.digest for name, split in corpus.splits.items()})
        folder.copy_findings(corpus.folder / REJECTED, corpus.folder / LOSSES)
        terminal.show_data(corpus.counts(), folder.path)
        if folder.result.exists():
            terminal.say("This run has already finished.")
        else:
            connection.enter_context(connected())
            placement = place(job, live_nodes())
            run = Run(task, corpus, folder, placement.workers, placement.on_gpu)
            write_json(folder.result, work(run, placement, terminal))
    return dict(read_json(folder.result))
