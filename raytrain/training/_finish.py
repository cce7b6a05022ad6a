"""After the last step: export the chosen checkpoint, and test what was exported."""

from contextlib import ExitStack, nullcontext
from functools import cache
from typing import Any

from torch import Tensor, nn

from raytrain._files import atomic, json_line, read_json_lines
from raytrain._run_folder import FORMAT, RunFolder
from raytrain.training._checkpoint import Checkpoints
from raytrain.training._evaluation import Validator, collate_split, evaluate
from raytrain.training._lora import merge_adapters
from raytrain.training._run import Run
from raytrain.training._world import World


def finish(run: Run, world: World, trained: RunFolder | None = None) -> dict[str, Any]:
    """The run's result. `trained` holds the checkpoints, if the run's own folder does not."""
    checkpoints = Checkpoints(trained or run.folder)
    if world.leads:
        _export(run, checkpoints.weights(checkpoints.latest().chosen_step))
    world.wait_for_all()
    progress = checkpoints.latest()
    exported = cache(lambda: run.task.build_model(run.labels, run.folder.model).to(world.device))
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
