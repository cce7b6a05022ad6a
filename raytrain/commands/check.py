"""`raytrain check`: all that `train` does before its first step, and the plan that follows."""

from contextlib import ExitStack
from typing import Any

import torch

from raytrain.cluster.nodes import Cluster, look_at_cluster
from raytrain.cluster.placement import NoRoom, place
from raytrain.cluster.session import cluster_is_given, usable_cores
from raytrain.commands.steps import Launch
from raytrain.data.plan import Mixture
from raytrain.data.store import LOSSES, REJECTED
from raytrain.job import Job
from raytrain.reporting.terminal import quiet
from raytrain.storage.paths import files_below, stamp
from raytrain.storage.run_folder import RunFolder
from raytrain.training.model_setup import adapt
from raytrain.training.run import Run
from raytrain.training.strategies.zero_config import check_deepspeed_is_installed, with_deepspeed_checked

FORMAT = 1
_BYTES_PER_WEIGHT = 4
_MOMENTS_PER_WEIGHT = 2


def run_check(job: Job) -> dict[str, Any]:
    check_deepspeed_is_installed(job)
    job, folder = with_deepspeed_checked(job), RunFolder.of(job)
    with quiet() as terminal, ExitStack() as stack:
        run = Launch(job, folder, terminal, stack).bind(job)
        run.selection_metric()
        placement, size = _placement(job), _size(run)
    lists = [run.corpus.folder / name for name in (REJECTED, LOSSES)]
    steps = {"steps": run.steps, "steps_per_epoch": run.plan.steps_per_epoch, "batch_size": job.train.batch_size}
    return {
        "format": FORMAT,
        "data": run.corpus.counts(),
        "remedies": run.task.remedies,
        "lists": [str(path) for path in lists if stamp(path).size],
        "plan": steps | placement | size | {"mixture": _mixture(run)},
    }


def _placement(job: Job) -> dict[str, Any]:
    here = {"here": {"CPU": usable_cores(), "GPU": torch.cuda.device_count()}}
    try:
        placed = place(job, look_at_cluster() if cluster_is_given() else Cluster(here, here, embedded=True))
    except NoRoom as lack:
        return {"workers": None, "device": None, "collators": None, "waits_for": str(lack)}
    device = "gpu" if placed.on_gpu else "cpu"
    return {"workers": placed.workers, "device": device, "collators": placed.collators, "waits_for": None}


def _size(run: Run) -> dict[str, int]:
    parameters = list(adapt(run.task.outline_model(run.labels), run.job).parameters())
    weights = sum(each.numel() for each in parameters)
    checkpoint = weights + _MOMENTS_PER_WEIGHT * sum(each.numel() for each in parameters if each.requires_grad)
    checkpoints = run.job.train.keep_last + 2  # The best, and one that is being written.
    prepared = sum(stamp(file).size for file in files_below(run.corpus.folder))
    return {"parameters": weights, "disk_bytes": prepared + _BYTES_PER_WEIGHT * (checkpoints * checkpoint + weights)}


def _mixture(run: Run) -> list[dict[str, Any]] | None:
    if not isinstance(run.plan, Mixture):
        return None
    return [
        {"source": source, "rows": sum(run.corpus.splits["train"].shard_rows(entry)), "drawn": drawn}
        for entry, (source, drawn) in enumerate(zip(run.job.data.train, run.plan.drawn_by(run.steps), strict=True))
    ]
