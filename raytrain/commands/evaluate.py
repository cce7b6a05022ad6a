"""`raytrain evaluate`: a trained model's scores on some data, in this process."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import nn

from raytrain.data.inputs import as_sources
from raytrain.data.prepare import prepare_for_scoring
from raytrain.data.sources import find_files
from raytrain.errors import UserError
from raytrain.inference.bootstrap import Bootstrap
from raytrain.inference.predictor import Trained, open_trained
from raytrain.keys import Values
from raytrain.reporting.terminal import open_terminal
from raytrain.results import Scores, Threshold, label_rows
from raytrain.storage.run_folder import FORMAT, RunFolder
from raytrain.tasks.outcome import Counts
from raytrain.training.evaluation import collate_split, score_split
from raytrain.training.run import Run
from raytrain.training.world import World, local_world

_THRESHOLDS = [step / 20 for step in range(1, 20)]


def evaluate(model: str, data: object, validation: object, values: Values, *, owns_process: bool) -> Scores:
    with ExitStack() as stack:
        stack.enter_context(open_terminal(owns_process=owns_process))
        trained = open_trained(model, values)
        world = stack.enter_context(local_world(trained.task.job, owns_process=owns_process))
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="raytrain-"))
        sources = as_sources(data, "data", Path(scratch))
        run = _prepared(trained, sources, Path(scratch, "data"))
        labels, metric = run.corpus.splits["test"].labels, run.selection_metric()
        searches = run.task.has_threshold(labels) and metric != "loss"
        if validation is not None and not searches:
            raise UserError("--validation: it serves to choose a threshold, and this model has none")
        held_out = (
            _own_validation(trained) if validation is None else as_sources(validation, "validation", Path(scratch))
        )
        tuning = _prepared(trained, held_out, Path(scratch, "validation")) if searches and held_out else None
        network, bootstrap = trained.load(world.device), Bootstrap()
        scores = score_split(run, "test", collate_split(run, "test", world), network, world, bootstrap.see)
        if metric not in scores:
            raise UserError(f"{', '.join(sources)}: no row has a label to score; raytrain predict takes such rows")
        intervals = _intervals(run, bootstrap, scores)
        best = tuning and _best_threshold(tuning, run, network, world)
    findings = run.corpus.summary()["test"]
    return {"format": FORMAT, "metric": metric, **scores, "intervals": intervals, "threshold": best, "data": findings}


def _prepared(trained: Trained, sources: list[str], folder: Path) -> Run:
    for source in sources:
        find_files(source, "DATA", trained.task.job)  # So that an error does not speak of `data.test`.
    task = trained.task.for_job(trained.task.job.replace({"data.train": sources, "data.test": sources}))
    corpus = prepare_for_scoring(task.job, task, folder, trained.labels)
    return Run(task, corpus, RunFolder(folder))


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


def _intervals(run: Run, bootstrap: Bootstrap, scores: Scores) -> dict[str, list[float]]:
    """Of the metrics. Those of the labels' F1 go into `scores`."""
    labels = run.corpus.splits["test"].labels
    names = run.task.metric_names(labels)

    def score(counts: Counts) -> dict[object, float]:
        found = run.task.metrics(counts, labels)
        return dict(
            [*((name, found[name]) for name in names), *((key, row["f1"]) for key, row in label_rows(found).items())]
        )

    intervals = bootstrap.intervals(score)
    for key, row in label_rows(scores).items():
        row["f1_interval"] = intervals.get(key)
    return {name: intervals[name] for name in names}


def _best_threshold(tuning: Run, scored: Run, network: nn.Module, world: World) -> Threshold:
    metric, own = scored.selection_metric(), scored.job.model.threshold
    curve = dict(zip(_THRESHOLDS, _scores_at(tuning, _THRESHOLDS, network, world), strict=True))
    if metric not in curve[0.5]:
        raise UserError(f"--validation: its rows have no labels for {metric}")
    best = max(curve, key=lambda threshold: (curve[threshold][metric], -abs(threshold - own)))
    [scores] = _scores_at(scored, [best], network, world)
    return {
        "chosen_on": tuning.job.data.train,
        "best": best,
        "validation": [[threshold, each[metric]] for threshold, each in curve.items()],
        "scores": {name: value for name, value in scores.items() if isinstance(value, float)},
    }


@torch.no_grad()
def _scores_at(run: Run, thresholds: list[float], network: nn.Module, world: World) -> list[Scores]:
    totals = [Counts() for _ in thresholds]
    for chunk in collate_split(run, "test", world):
        for _, batch in chunk:
            for total, counts in zip(
                totals, run.task.counts_at(network, batch.to(world.device), thresholds), strict=True
            ):
                total.update(counts)
    return [run.task.metrics(total, run.corpus.splits["test"].labels) for total in totals]
