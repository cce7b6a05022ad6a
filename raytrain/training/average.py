"""Averaging the weights of a sweep's best trials. Trials from one start often lie around a better model than any."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import save_file

from raytrain.results import Average, Progress, Validation, objective
from raytrain.storage.checkpoints import Checkpoint, Checkpoints
from raytrain.storage.run_folder import RunFolder
from raytrain.training.evaluation import Validator
from raytrain.training.export import export_model, write_model
from raytrain.training.failures import explaining_full_disk
from raytrain.training.run import Run
from raytrain.training.scoring_model import load_for_scoring
from raytrain.training.tensors import StoredTensors
from raytrain.training.world import World


def export_best_average(run: Run, world: World, trials: Mapping[int, Progress]) -> tuple[Average, Progress]:
    """Tries the mean of the best two `trials`, then of three, and exports the better if it beats the first alone."""
    winner, metric = next(iter(trials.values())), run.selection_metric()
    checkpoints = [
        Checkpoints(run.folder.trial(number)).with_verified_weights(progress.chosen_step)
        for number, progress in trials.items()
    ]
    validator = Validator(run, world, run.job.train.eval_rows)
    with explaining_full_disk(run.folder), tempfile.TemporaryDirectory(prefix="raytrain-") as scratch:
        scores: dict[int, Validation] = {}
        for count in range(2, len(trials) + 1):
            folder = RunFolder(Path(scratch, str(count)))
            mean = _mean(checkpoints[:count], folder, winner.chosen_step)
            write_model(run.task, run.labels, mean, model := Path(scratch, f"model-{count}"))
            scores[count] = validator.score(load_for_scoring(run.task, run.labels, model, world))
        count = max(scores, key=lambda count: objective(scores[count]["validation"], metric))
        assert winner.best
        is_better = objective(scores[count]["validation"], metric) > objective(winner.best["validation"], metric)
        if is_better:
            winner = winner.model_copy(update={"best": scores[count]})
            export_model(run, world, winner, RunFolder(Path(scratch, str(count))))
    return Average(trials=list(trials)[:count], score=scores[count]["validation"][metric], exported=is_better), winner


def _mean(checkpoints: list[Checkpoint], folder: RunFolder, step: int) -> Checkpoint:
    first, *others = (StoredTensors(each, "model").all() for each in checkpoints)
    mean = {
        name: sum((each[name] for each in others), own) / len(checkpoints) if own.is_floating_point() else own
        for name, own in first.items()
    }
    with Checkpoints(folder).saving(Progress(step=step), 1, {}, checkpoints[0].base) as drafts:
        save_file(mean, drafts["model"])
        save_file({}, drafts["optimizer"])
    return Checkpoints(folder).at(step)
