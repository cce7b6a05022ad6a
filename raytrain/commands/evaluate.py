"""`raytrain evaluate`: a trained model's scores on some data, in this process."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from raytrain.data.inputs import as_sources
from raytrain.data.prepare import prepare_for_scoring
from raytrain.data.sources import find_files
from raytrain.errors import UserError
from raytrain.inference.bootstrap import Bootstrap
from raytrain.inference.trained import Trained, open_trained
from raytrain.results import label_rows
from raytrain.storage.run_folder import FORMAT, RunFolder
from raytrain.tasks.outcome import Counts
from raytrain.training.evaluation import collate_split, evaluate
from raytrain.training.run import Run
from raytrain.training.world import World, local_world

_THRESHOLDS = [step / 20 for step in range(1, 20)]


def run_evaluation(model: str, data: Any, validation: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    trained = open_trained(model, values)
    world = local_world(trained.task.job)
    with tempfile.TemporaryDirectory(prefix="raytrain-") as scratch:
        sources = as_sources(data, "data", Path(scratch))
        run = _prepared(trained, sources, Path(scratch, "data"), world)
        labels, metric = run.corpus.splits["test"].labels, run.selection_metric()
        searches = run.task.has_threshold(labels) and metric != "loss"
        if validation is not None and not searches:
            raise UserError("--validation: it serves to choose a threshold, and this model has none")
        held_out = (
            _own_validation(trained) if validation is None else as_sources(validation, "validation", Path(scratch))
        )
        tuning = _prepared(trained, held_out, Path(scratch, "validation"), world) if searches and held_out else None
        network, bootstrap = trained.load(world.device), Bootstrap()
        scores = evaluate(run, "test", collate_split(run, "test", world), network, world, bootstrap.see)
        if metric not in scores:
            raise UserError(f"{', '.join(sources)}: no row has a label to score; raytrain predict takes such rows")
        intervals = _intervals(run, bootstrap, scores)
        best = tuning and {"chosen_on": held_out, **_best_threshold(tuning, run, network, world)}
    findings = run.corpus.counts()["test"]
    return {"format": FORMAT, "metric": metric, **scores, "intervals": intervals, "threshold": best, "data": findings}


def _prepared(trained: Trained, sources: list[str], folder: Path, world: World) -> Run:
    for source in sources:
        find_files(source, "DATA", trained.task.job)  # So that an error does not speak of `data.test`.
    task = trained.task.for_job(trained.task.job.replace({"data.train": sources, "data.test": sources}))
    corpus = prepare_for_scoring(task.job, task, folder, trained.labels)
    return Run(task, corpus, RunFolder(folder), workers=1, on_gpu=world.device.type == "cuda")


def _own_validation(trained: Trained) -> list[str]:
    """The run's, if it had files for it and they can be found from here."""
    job = trained.run and trained.run.read_job()
    if not job or not isinstance(own := job.data.validation, list | dict):
        return []
    sources = own if isinstance(own, list) else next(iter(own.values()))
    try:
        return [source for source in sources if find_files(source, "data.validation", job)]
    except UserError:
        return []


def _intervals(run: Run, bootstrap: Bootstrap, scores: dict[str, Any]) -> dict[str, list[float]]:
    """Of the metrics. Those of the labels' F1 go into `scores`."""
    labels = run.corpus.splits["test"].labels
    names = run.task.metric_names(labels)

    def score(counts: Counts) -> dict[Any, float]:
        found = run.task.metrics(counts, labels)
        return {name: found[name] for name in names} | {key: row["f1"] for key, row in label_rows(found).items()}

    intervals = bootstrap.intervals(score)
    for key, row in label_rows(scores).items():
        row["f1_interval"] = intervals.get(key)
    return {name: intervals[name] for name in names}


def _best_threshold(tuning: Run, scored: Run, network: nn.Module, world: World) -> dict[str, Any]:
    metric, own = scored.selection_metric(), scored.job.model.threshold
    curve = dict(zip(_THRESHOLDS, _scores_at(tuning, _THRESHOLDS, network, world), strict=True))
    if metric not in curve[0.5]:
        raise UserError(f"--validation: its rows have no labels for {metric}")
    best = max(curve, key=lambda threshold: (curve[threshold][metric], -abs(threshold - own)))
    [scores] = _scores_at(scored, [best], network, world)
    return {
        "best": best,
        "validation": [[threshold, each[metric]] for threshold, each in curve.items()],
        "scores": {name: value for name, value in scores.items() if isinstance(value, float)},
    }


@torch.no_grad()
def _scores_at(run: Run, thresholds: list[float], network: nn.Module, world: World) -> list[dict[str, Any]]:
    totals = [Counts() for _ in thresholds]
    for chunk in collate_split(run, "test", world):
        for _, batch in chunk:
            for total, counts in zip(
                totals, run.task.counts_at(network, batch.to(world.device), thresholds), strict=True
            ):
                total.update(counts)
    return [run.task.metrics(total, run.corpus.splits["test"].labels) for total in totals]
