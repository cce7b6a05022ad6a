"""After the last step: export the chosen checkpoint, and test what was exported."""

from contextlib import ExitStack
from typing import Any

from raytrain._files import atomic, json_line
from raytrain._run_folder import FORMAT, RunFolder
from raytrain.training._checkpoint import Checkpoints
from raytrain.training._evaluation import collate_split, evaluate
from raytrain.training._run import Run
from raytrain.training._world import World


def finish(run: Run, world: World, trained: RunFolder | None = None) -> dict[str, Any]:
    """The run's result. `trained` holds the checkpoints, if the run's own folder does not."""
    checkpoints = Checkpoints(trained or run.folder)
    if world.leads:
        with atomic(run.folder.model) as draft:
            run.task.export(checkpoints.weights(checkpoints.latest().chosen_step), run.labels, draft)
    world.wait_for_all()
    progress = checkpoints.latest()
    return {
        "format": FORMAT,
        "steps": progress.step,
        "model": str(run.folder.model),
        "model_step": progress.chosen_step,
        "metric": run.selection_metric(),
        "data": run.corpus.counts(),
        "validation": progress.best_validation,
        "test": _test(run, world) if "test" in run.corpus.splits else None,
    }


def _test(run: Run, world: World) -> dict[str, Any]:
    model = run.task.build_model(run.labels, run.folder.model).to(world.device)
    with ExitStack() as stack:
        file = (
            stack.enter_context(stack.enter_context(atomic(run.folder.predictions)).open("wb")) if world.leads else None
        )

        def write(predictions: list[dict[str, Any]]) -> None:
            if file:
                file.writelines(map(json_line, predictions))

        return evaluate(run, "test", collate_split(run, "test", world), model, world, write)
