"""`raytrain check`: all that `train` does before its first step, and the plan that follows."""

import numpy as np
import orjson
import torch

from raytrain.cluster.connection import Connection
from raytrain.cluster.nodes import Cluster, look_at_cluster
from raytrain.cluster.placement import NoRoom, place
from raytrain.cluster.session import cluster_is_given, usable_cores
from raytrain.commands.steps import load_task, with_choices
from raytrain.data.plan import Mixture
from raytrain.data.prepare import prepare
from raytrain.data.store import LOST_LABELS, REJECTED, SplitReader
from raytrain.data.write_splits import write_out
from raytrain.job import Job
from raytrain.reporting.terminal import open_terminal
from raytrain.results import CheckResult, CorpusDraws, RowPreview, TrainingPlan
from raytrain.storage.paths import files_below, locate, stamp
from raytrain.storage.run_folder import FORMAT, RunFolder
from raytrain.training.model_setup import adapt
from raytrain.training.run import Run
from raytrain.training.strategies.zero_config import with_deepspeed_checked

_ROWS_SHOWN = 3
_BYTES_PER_WEIGHT = 4
_MOMENTS_PER_WEIGHT = 2


def check(job: Job, *, owns_process: bool, write_splits: str | None = None) -> CheckResult:
    job, folder = with_deepspeed_checked(job), RunFolder.of(job)
    with open_terminal(owns_process=owns_process) as terminal, Connection(job, folder, terminal) as cluster:
        task = load_task(job, cluster)
        corpus = prepare(job, task, folder.cache, cluster.starmap_for(job), reread=True)
        run = with_choices("train", Run(task, corpus, folder))
        run.selection_metric()
        plan, described, preview = _plan(run), task.describe_task(run.labels), _preview(run)
        written = write_out(job, corpus, locate(write_splits, job.storage_options)) if write_splits else []
    lists = [str(path) for name in (REJECTED, LOST_LABELS) if stamp(path := corpus.folder / name).size]
    return CheckResult(
        format=FORMAT,
        task=described,
        preview=preview,
        data=corpus.summary(),
        remedies=task.remedies,
        lists=lists,
        written=written,
        plan=plan,
    )


def _preview(run: Run) -> list[RowPreview]:
    """The first, a middle and the last training row, from the shards that the workers will read."""
    reader = SplitReader(run.corpus, "train")
    ids = np.unique(np.linspace(0, run.corpus.splits["train"].rows - 1, _ROWS_SHOWN, dtype=np.int64))
    shown = (run.task.preview_row(run.task.parse(orjson.loads(record)), run.labels) for record in reader.records(ids))
    return [
        {"at": at, "input": text, "answer": answer}
        for at, (text, answer) in zip(reader.places(ids), shown, strict=True)
    ]


def _plan(run: Run) -> TrainingPlan:
    here = {"here": {"CPU": usable_cores(), "GPU": torch.cuda.device_count()}}
    placed, waits_for = None, None
    try:
        placed = place(run.job, look_at_cluster() if cluster_is_given() else Cluster(here, here, embedded=True))
    except NoRoom as lack:
        waits_for = str(lack)
    parameters = list(adapt(run.task.meta_model(run.labels), run.job).parameters())
    weights = sum(each.numel() for each in parameters)
    checkpoint = weights + _MOMENTS_PER_WEIGHT * sum(each.numel() for each in parameters if each.requires_grad)
    checkpoints = run.job.train.keep_last + 2  # The best, and one that is being written.
    prepared = sum(stamp(file).size for file in files_below(run.corpus.folder))
    return TrainingPlan(
        steps=run.steps,
        steps_per_epoch=run.plan.steps_per_epoch,
        batch_size=run.job.train.batch_size,
        encoder_lr=run.job.train.encoder_lr,
        head_lr=run.job.train.head_lr,
        workers=placed.workers if placed else None,
        device=("gpu" if placed.on_gpu else "cpu") if placed else None,
        collators=placed.collators if placed else None,
        waits_for=waits_for,
        parameters=weights,
        disk_bytes=prepared + _BYTES_PER_WEIGHT * (checkpoints * checkpoint + weights),
        mixture=_mixture(run),
    )


def _mixture(run: Run) -> list[CorpusDraws] | None:
    if not isinstance(run.plan, Mixture):
        return None
    return [
        {"source": source, "rows": sum(run.corpus.splits["train"].shard_rows(entry)), "drawn": drawn}
        for entry, (source, drawn) in enumerate(zip(run.job.data.train, run.plan.drawn_by(run.steps), strict=True))
    ]
