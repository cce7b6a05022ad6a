"""`raytrain export`: a trained model as an ONNX graph, which is kept only if it scores as the original does."""

import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from raytrain.commands.given import as_sources
from raytrain.errors import UserError
from raytrain.inference.labelled import SPLIT, Rows, RowsChanged, find_again, held_out_rows, require_labels
from raytrain.inference.onnx.int8 import Sizes, measuring_channels
from raytrain.inference.onnx.running import GRAPH
from raytrain.inference.onnx.tracing import write_graph
from raytrain.inference.predictor import Trained, open_trained
from raytrain.job.keys import Values
from raytrain.reporting.model_card import as_code
from raytrain.reporting.onnx_card import card_lines, example
from raytrain.reporting.terminal import open_terminal
from raytrain.results import ExportResult, ModelFigures
from raytrain.storage.exports import CARD
from raytrain.storage.files import copy, write_text, writing_to
from raytrain.storage.paths import files_below, locate, location
from raytrain.storage.run_folder import EXPORT_RECORD, write_record
from raytrain.tasks.graph_task import GraphTask
from raytrain.training.batches import SplitCollator
from raytrain.training.evaluation import Evaluator
from raytrain.training.run import Run
from raytrain.training.shareable import exported_job
from raytrain.training.world import World, local_world

_MOST_LOST = 0.005
_ROWS_TO_BE_SURE = 1000
"""On fewer, a handful of answers that were close to a tie make up that loss."""
_ROWS_TIMED = 50
_ON_A_CPU = {"scaling.device": "cpu", "train.precision": "fp32"}


def export(
    model: str, folder: str, validation: object, values: Values, *, int8: bool, owns_process: bool
) -> ExportResult:
    with ExitStack() as stack:
        terminal = stack.enter_context(open_terminal(owns_process=owns_process))
        trained = open_trained(model, {**values, **_ON_A_CPU})
        task, target = _graph_task(model, trained), locate(folder, trained.task.job.storage_options)
        if target.exists() and (not target.is_dir() or files_below(target)):
            raise UserError(f"{folder}: it exists already; name a new or empty folder")
        world = stack.enter_context(local_world(task.job, owns_process=owns_process))
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="raytrain-")))
        rows, run = _validation(model, trained, validation, scratch, values)
        evaluator, metric = Evaluator(run, SPLIT, world), run.main_score()

        terminal.say(f"Scoring the original on {evaluator.rows:,} rows")
        original = trained.load(world.device)
        with measuring_channels(original) as sizes:
            scores = evaluator.score(original)
        require_labels(scores, metric, rows)
        task.export(original.state_dict(), trained.labels, draft := scratch / "model")
        before = _figures(scores[metric], draft, original, run, world)
        del original

        weights = "int8" if int8 else "fp32"
        terminal.say(f"Writing the graph in {weights}, and scoring it")
        inputs = _turn_into_graph(draft, task, trained, sizes if int8 else None)
        exported = open_trained(str(draft), {**values, **_ON_A_CPU}).load(world.device)
        after = _figures(evaluator.score(exported)[metric], draft, exported, run, world)
        if not after["score"] >= before["score"] - _MOST_LOST:
            advice = _advice_on_int8(evaluator.rows) if int8 else "torch has not traced this kind of model rightly"
            raise UserError(
                f"in {weights}, {metric} falls from {before['score']:.4f} to {after['score']:.4f} on "
                f"{evaluator.rows:,} rows, which is more than {_MOST_LOST}, so nothing was written; {advice}"
            )

        result = ExportResult(
            folder=location(target),
            weights=weights,
            metric=metric,
            rows=evaluator.rows,
            threads=torch.get_num_threads(),
            original=before,
            exported=after,
        )
        answer, remark = task.graph_answer(trained.labels)
        code = as_code("python", example(task.graph_inputs(), inputs, task.job.model.max_length, answer))
        write_text(draft / CARD, "\n".join(card_lines(task.job.task, code, remark, result)) + "\n")
        with writing_to(target):
            for file in sorted(files_below(draft), key=lambda file: file.name == EXPORT_RECORD):  # It vouches for all.
                copy(file, target / str(file.relative_to(draft)))
    return result


def _advice_on_int8(rows: int) -> str:
    if rows >= _ROWS_TO_BE_SURE:
        return "leave out --int8"
    return "on so few rows that may be chance, so name more with --validation, or leave out --int8"


def _graph_task(model: str, trained: Trained) -> GraphTask[Any, Any]:
    task = trained.task
    if trained.is_onnx:
        raise UserError(f"{model}: it is an ONNX export already; name the run that it came from")
    if not isinstance(task, GraphTask) or task.job.has_own_task or task.job.spec.answer == "choice":
        raise UserError(
            f"{model}: its task is {task.job.task}, and ONNX is for classification, regression, token_classification, "
            "embedding, reranking and extraction"
        )
    return task


def _validation(model: str, trained: Trained, given: object, scratch: Path, values: Values) -> tuple[Rows, Run]:
    advice = "name labelled rows with --validation, on which to check the export"
    own = trained.run and held_out_rows(trained.run, "validation")
    if not (rows := own if given is None else Rows(as_sources(given, "validation", scratch))):
        raise UserError(f"{model}: {'the run has no validation set' if trained.run else 'it is not a run'}; {advice}")
    try:
        return find_again(trained, rows, scratch / "validation", values)
    except RowsChanged as error:
        raise UserError(f"{error}; {advice}") from None


def _turn_into_graph(folder: Path, task: GraphTask[Any, Any], trained: Trained, sizes: Sizes | None) -> list[str]:
    """Puts the graph in place of an ordinary export's weights. Returns the names of its inputs."""
    task.drop_graph_weights(folder)
    inputs = write_graph(task.graph_network(trained.labels), folder / GRAPH, sizes)
    stored = trained.record.model_dump() if trained.record else {"labels": trained.labels}
    write_record(folder / EXPORT_RECORD, stored | {"job": exported_job(task, task.job)[0], "is_onnx": True})
    return inputs


@torch.no_grad()
def _figures(score: float, folder: Path, model: nn.Module, run: Run, world: World) -> ModelFigures:
    collator, seconds = SplitCollator(run, SPLIT, world), []
    for row in np.unique(np.linspace(0, run.corpus.splits[SPLIT].rows - 1, _ROWS_TIMED, dtype=np.int64)):
        began = time.perf_counter()
        run.task.evaluate(model, collator.collate(np.array([row])))
        seconds.append(time.perf_counter() - began)
    files = (each for each in files_below(folder) if each.suffix in (".safetensors", ".onnx", ".data"))
    return ModelFigures(
        score=score, bytes=sum(each.stat().st_size for each in files), seconds=statistics.median(seconds)
    )
