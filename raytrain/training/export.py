"""After the last step: export the chosen checkpoint, and test what was exported."""

from contextlib import ExitStack, nullcontext
from functools import cache
from typing import Any

from torch import Tensor, nn

from raytrain.storage.files import atomic, downloaded, json_line, read_json_lines, write_json, write_text
from raytrain.storage.run_folder import EXPORT_RECORD, FORMAT, RunFolder
from raytrain.tasks.outcome import Outcome
from raytrain.training.checkpoint import Checkpoints, Progress
from raytrain.training.evaluation import Mistakes, Validator, collate_split, evaluate
from raytrain.training.failures import explaining_full_disk
from raytrain.training.model_card import model_card
from raytrain.training.model_setup import merge_adapters
from raytrain.training.run import Run
from raytrain.training.world import World

_JOB_IN_EXPORT: Any = {
    **dict.fromkeys(("task", "task_options", "extraction", "classification", "seq2seq"), True),
    "model": {"name", "max_length", "threshold"},
    "data": {"fields", "preset"},
    "train": {"metric"},
}


def finish(run: Run, world: World, trained: tuple[RunFolder, Progress] | None = None) -> dict[str, Any]:
    """The run's result. `trained` is a trial's folder and its last state, if the run itself did not train."""
    world.wait_for_all()
    folder, progress = trained or (run.folder, Checkpoints(run.folder).latest())
    if world.leads:
        with explaining_full_disk(run.folder):
            _export(run, Checkpoints(folder).verified_weights(progress.chosen_step))
    world.wait_for_all()

    @cache
    def exported() -> nn.Module:
        with downloaded(run.folder.model) as local:
            return run.task.build_model(run.labels, local).to(world.device)

    best = Validator(run, world).score(exported()) if progress.best and run.job.train.eval_rows else progress.best
    test = _review(run, "test", exported(), world) if "test" in run.corpus.splits else None
    if best and "loss" not in (test or {}):  # The report shows the mistakes of a split that has labels.
        _review(run, "validation", exported(), world)
    result = {
        "format": FORMAT,
        "steps": progress.step,
        "stopped_early": progress.step < run.steps,
        "skipped_steps": progress.skipped_steps,
        "restarts": read_json_lines(run.folder.restarts),
        "model": str(run.folder.model),
        "model_step": progress.chosen_step,
        "metric": run.selection_metric(),
        "data": run.corpus.counts(),
        "baseline": progress.baseline and progress.baseline["validation"],
        **(best or {"validation": None}),
        "test": test,
    }
    if world.leads:
        write_text(run.folder.model / "README.md", model_card(run.job, run.task.card(run.labels), result, run.digests))
    return result


def _export(run: Run, weights: dict[str, Tensor]) -> None:
    lora = run.job.train.lora
    if lora.rank:
        with atomic(run.folder.adapter) if lora.export == "adapter" else nullcontext() as draft:
            weights = merge_adapters(run.task.build_model(run.labels), run.job, weights, draft)
    with atomic(run.folder.model) as draft:
        run.task.export(weights, run.labels, draft)
        job = run.job.model_dump(include=_JOB_IN_EXPORT)
        record = {"format": FORMAT, "job": job, "labels": run.labels, "fixed_schema": run.task.has_fixed_schema}
        write_json(draft / EXPORT_RECORD, record)


def _review(run: Run, split: str, model: nn.Module, world: World) -> dict[str, Any]:
    """The split's scores. Stores its worst mistakes, and of the test split every prediction."""
    mistakes = Mistakes(run, split)
    with ExitStack() as stack:
        writes = world.leads and split == "test"
        file = stack.enter_context(stack.enter_context(atomic(run.folder.predictions)).open("wb")) if writes else None

        def see(outcomes: dict[int, Outcome]) -> None:
            mistakes.see(outcomes)
            if file:
                file.writelines(json_line({"input": each.input, **each.fields()}) for each in outcomes.values())

        scores = evaluate(run, split, collate_split(run, split, world), model, world, see)
    if world.leads:
        write_json(run.folder.mistakes, mistakes.summary())
    return scores
