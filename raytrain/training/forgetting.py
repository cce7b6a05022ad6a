"""Each named validation set's score before and after training, and whether a drop exceeds chance."""

import math
from collections.abc import Callable
from functools import cache, partial

from torch import nn

from raytrain.data.sources import named_validation_splits
from raytrain.results import Change, Progress, Scores
from raytrain.tasks.outcome import Counts
from raytrain.training.bootstrap import paired_intervals
from raytrain.training.evaluation import collate_split, for_scoring, score_split
from raytrain.training.model_setup import build_model, warm_start
from raytrain.training.run import Run
from raytrain.training.thresholds import with_threshold
from raytrain.training.world import World

_SAME_LOSS = 0.02
"""Two losses of one model differ by less than this share, whatever the precision."""


def measure_changes(
    run: Run, world: World, progress: Progress, after: dict[str, Scores], trained: Callable[[], nn.Module]
) -> dict[str, Change]:
    """The starting model is scored again only where a score fell, or step 0 did not score the whole set."""

    @cache
    def starting() -> nn.Module:
        model = build_model(run.task, run.labels)
        if run.task.warm_start_file:
            warm_start(model.encoder, run.task.warm_start_file, run.job.model.warm_start)
        return for_scoring(model, run.job, world)

    @cache
    def scored(split: str, model: Callable[[], nn.Module]) -> tuple[Scores, list[Counts]]:
        rows: list[Counts] = []
        chunks = collate_split(run, split, world)
        asked = with_threshold(run, progress.baseline) if model is starting else run
        scores = score_split(
            asked, split, chunks, model(), world, lambda seen: rows.extend(each.counts for each in seen.values())
        )
        return scores, rows

    baseline = progress.baseline.get("validation_sets", {}) if progress.baseline and not run.job.train.eval_rows else {}
    changes = {}
    for name, split in named_validation_splits(run.job.data).items():
        labels = run.corpus.splits[split].labels
        names = [each for each in run.task.metric_names(labels) if each in after[name]]
        if not names:
            continue
        metric = run.selection_metric() if run.selection_metric() in names else names[0]
        before = baseline.get(name) or scored(split, starting)[0]
        change = changes[name] = Change(metric=metric, before=before[metric], after=after[name][metric], interval=None)
        if change["after"] < change["before"]:
            again, rows = scored(split, starting)
            # Unless the starting model has been replaced since step 0.
            if math.isclose(again.get("loss", 0), before.get("loss", 0), rel_tol=_SAME_LOSS):
                score = partial(_one_metric, run, labels, metric)
                change["interval"] = paired_intervals(rows, scored(split, trained)[1], score, score)[metric]
    return changes


def _one_metric(run: Run, labels: object, metric: str, counts: Counts) -> dict[str, float]:
    return {name: score for name, score in run.task.metrics(counts, labels).items() if name == metric}
