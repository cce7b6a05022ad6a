"""After the last step: export the chosen checkpoint, and test what was exported."""

from contextlib import ExitStack, nullcontext
from functools import cache
from typing import Any

from torch import Tensor, nn

from raytrain._files import atomic, downloaded, json_line, read_json_lines
from raytrain._run_folder import FORMAT, RunFolder
from raytrain.training._checkpoint import Checkpoints, Progress
from raytrain.training._evaluation import Validator, collate_split, evaluate
from raytrain.training._failures import explaining_full_disk
from raytrain.training._lora import merge_adapters
from raytrain.training._run import Run
from raytrain.training._world import World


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
    return {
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
        "test": _test(run, exported(), world) if "test" in run.corpus.splits else None,
    }


def _export(run: Run, weights: dict[str, Tensor]) -> None:
    lora = run.job.train.lora
    if lora.rank:
        with atomic(run.folder.adapter) if lora.export == "adapter" else nullcontext() as draft:
            weights = merge_adapters(run.task.build_model(run.labels), run.job, weights, draft)
    with atomic(run.folder.model) as draft:
        run.task.export(weights, run.labels, draft)


def _test(run: Run, model: nn.Module, world: World) -> dict[str, Any]:
    with ExitStack() as stack:
        file = (
            stack.enter_context(stack.enter_context(atomic(run.folder.predictions)).open("wb")) if world.leads else None
        )

        def write(predictions: list[dict[str, Any]]) -> None:
            if file:
                file.writelines(map(json_line, predictions))

        return evaluate(run, "test", collate_split(run, "test", world), model, world, write)
