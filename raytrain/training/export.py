"""After the last step: export the chosen checkpoint, and test what was exported."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import torch
from torch import nn

from raytrain.job import Job
from raytrain.models.mapped import mapping_weights
from raytrain.results import Progress, RunResult, Scores
from raytrain.storage.checkpoints import Checkpoint, Checkpoints
from raytrain.storage.exports import updating
from raytrain.storage.files import atomic, downloaded, json_line, read_json, read_json_lines
from raytrain.storage.paths import AnyPath, locate, location
from raytrain.storage.permissions import copy_permissions
from raytrain.storage.run_folder import EXPORT_RECORD, FORMAT, RunFolder, write_record
from raytrain.tasks.contract import Task
from raytrain.tasks.outcome import Outcome
from raytrain.training.evaluation import Evaluator, Validator, fitted_values, with_fitted
from raytrain.training.failures import explaining_full_disk
from raytrain.training.forgetting import measure_changes
from raytrain.training.lora import check_base, merged_weights
from raytrain.training.mistakes import Mistakes
from raytrain.training.precision import Precision, automatic_dtype
from raytrain.training.run import Run
from raytrain.training.scoring_model import load_for_scoring
from raytrain.training.shareable import Withheld, exported_job, write_withheld
from raytrain.training.tensors import StoredTensors, Tensors, batches_of, rounded, spilled
from raytrain.training.world import World


def export_model(run: Run, world: World, progress: Progress, trained_in: RunFolder) -> None:
    """Write the chosen checkpoint as an ordinary model. For a sweep, `trained_in` is the winner's folder."""
    world.wait_for_all()
    run = with_fitted(run, progress.best)
    run = run.with_values({"train.precision": _precision_to_store(run.job, world), "train.half_weights": False})

    def write() -> None:
        if exported_step(run.folder) == progress.chosen_step:
            return
        model, adapter = run.folder.model.name, run.folder.adapter.name
        with explaining_full_disk(run.folder), updating(run.folder, [model, adapter]) as draft:
            checkpoint = Checkpoints(trained_in).with_verified_weights(progress.chosen_step)
            has_adapter = run.job.train.lora.export == "adapter"
            withheld = write_model(
                run.task, run.labels, checkpoint, draft / model, draft / adapter if has_adapter else None
            )
            write_withheld(draft, withheld)

    world.on_leader(write, run.job.scaling.timeout)


def _precision_to_store(job: Job, world: World) -> str:
    """A GPU's usual half precision is stored as `auto`, so that a CPU or another GPU takes its own."""
    capabilities = world.gpu_capabilities()
    if (dtype := Precision.of(job, capabilities).dtype) == torch.float32:
        return "fp32"
    return "auto" if dtype == automatic_dtype(capabilities) else job.train.precision


def exported_step(folder: RunFolder) -> int | None:
    """Of the model that an extended run had finished with, if it is still there."""
    results = folder.results_before_extensions()
    return results[-1]["model_step"] if results and (folder.model / EXPORT_RECORD).exists() else None


def write_model(
    task: Task, labels: object, checkpoint: Checkpoint, folder: Path, adapter: Path | None = None
) -> list[Withheld]:
    """Neither folder exists yet. The weights go from file to file, so the model need not fit in memory."""
    stored = StoredTensors(checkpoint, "model")
    with ExitStack() as stack:
        stack.enter_context(mapping_weights(not task.has_own_model))
        weights = stack.enter_context(spilled(stored.in_batches(), folder)) if stored.has_parts else stored.whole
        weights, dtype = task.weights_to_export(weights, labels), _export_dtype(task)
        if task.job.train.lora.rank:
            merged = _merged(task, labels, weights, stored.base, adapter)
            weights = stack.enter_context(spilled(rounded(merged, dtype), folder))
        elif dtype != torch.float32:
            batches = ({name: weights[name] for name in names} for names in batches_of(weights))
            weights = stack.enter_context(spilled(rounded(batches, dtype), folder))
        task.export(weights, labels, folder)
    job, withheld = exported_job(task, _with_loadable_base(task) if task.job.has_own_task else task.job)
    record = {"job": job, "labels": labels, "fixed_schema": task.has_fixed_schema}
    has_local_start = any(each.place == ["model", "name"] for each in withheld)
    write_record(folder / EXPORT_RECORD, record | ({"had_local_start": True} if has_local_start else {}))
    for file in (*folder.rglob("*.safetensors"), *(adapter.glob("*.safetensors") if adapter else ())):
        copy_permissions(folder / EXPORT_RECORD, file)  # safetensors lets only the owner read, whatever the umask.
    return withheld


def _export_dtype(task: Task) -> torch.dtype:
    """A user's code loads the weights into a model of its own, so rounding them would only lose digits."""
    return torch.float32 if task.has_own_model else task.export_dtype


def _merged(task: Task, labels: object, weights: Tensors, base: str | None, adapter: Path | None) -> Iterator[Tensors]:
    model = task.build_model(labels)
    check_base(model, task.job, weights, base)
    return merged_weights(model, _with_loadable_base(task), weights, adapter)


def _with_loadable_base(task: Task) -> Job:
    """Neither peft nor a user's task can open a run or a checkpoint."""
    job = task.job
    if not task.model_folder or (locate(job.model.name, job.storage_options) / "config.json").exists():
        return job
    return job.replace({"model.name": location(task.model_folder)})


def evaluate_export(run: Run, world: World, progress: Progress) -> RunResult:
    """The run's result. The model is loaded again from its files, so the scores are those of what users get."""
    fitted = {key: value for key, value in fitted_values(run, progress.best).items() if key != "model.threshold"}
    run = with_fitted(run, progress.best)

    @cache
    def exported() -> nn.Module:
        with downloaded(run.folder.model) as local:
            return load_for_scoring(run.task, run.labels, local, world)

    differs = fitted or run.job.train.eval_rows or _is_rounded(run.folder.model)
    best = Validator(run, world).score(exported()) if progress.best and differs else progress.best
    test = _review(run, "test", exported(), world) if "test" in run.corpus.splits else None
    if best and "loss" not in (test or {}):  # The report shows the mistakes of a split that has labels.
        _review(run, "validation", exported(), world)
    result = RunResult(
        format=FORMAT,
        steps=progress.step,
        stopped_early=progress.step < run.steps,
        skipped_steps=progress.skipped_steps,
        restarts=read_json_lines(run.folder.restarts),
        model=location(run.folder.model),
        model_step=progress.chosen_step,
        metric=run.selection_metric(),
        data=run.corpus.summary(),
        baseline=progress.baseline["validation"] if progress.baseline else None,
        validation=best["validation"] if best else None,
        test=test,
    )
    if progress.best and "threshold" in progress.best:
        result["fitted_threshold"] = progress.best["threshold"]
    if fitted:
        result["fitted_values"] = fitted
    if best and "validation_sets" in best:
        result["validation_sets"] = best["validation_sets"]
        if run.job.train.eval_at_start:
            result["validation_changes"] = measure_changes(run, world, progress, best["validation_sets"], exported)
    return result


def _is_rounded(export: AnyPath) -> bool:
    return (export / "config.json").exists() and read_json(export / "config.json").get("dtype") in (
        "bfloat16",
        "float16",
    )


def _review(run: Run, split: str, model: nn.Module, world: World) -> Scores:
    """The split's scores. Stores its worst mistakes, and of the test split every prediction."""
    mistakes = Mistakes(run, split)
    with ExitStack() as stack:
        writes = world.leads and split == "test"
        file = stack.enter_context(stack.enter_context(atomic(run.folder.predictions)).open("wb")) if writes else None

        def see(outcomes: dict[int, Outcome]) -> None:
            mistakes.see(outcomes)
            if file:
                file.writelines(json_line({"input": each.input, **each.fields()}) for each in outcomes.values())

        scores = Evaluator(run, split, world).score(model, see)
    if world.leads:
        write_record(run.folder.mistakes, mistakes.summary())
    return scores
