"""`raytrain predict`: in this process where Ray would only add its start-up, else on a pool of actors."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple, TypeVar

from raytrain.commands.given import as_sources
from raytrain.data.inputs import Line, as_lines, in_chunks, paths_in, read_inputs
from raytrain.data.sources import find_files
from raytrain.errors import UserError
from raytrain.inference.output import Chunks, check_output, is_table, write_output
from raytrain.inference.predictor import Predictor, Trained, open_trained
from raytrain.job.keys import Values
from raytrain.process import Interruption, catching_signals
from raytrain.reporting.terminal import Terminal, open_terminal
from raytrain.results import OutputRows, PredictionSummary
from raytrain.storage.paths import AnyPath, RemotePath, locate, stamp
from raytrain.training.world import local_world

_BYTES_IN_PROCESS = 8 * 2**20
_T = TypeVar("_T")


class Texts(NamedTuple):
    """Bare texts, in place of rows."""

    texts: Sequence[str]


def predict_rows(
    model: str, data: object, schema: object, values: Values, *, owns_process: bool, top_k: int | None = None
) -> OutputRows:
    with open_terminal(owns_process=owns_process) as terminal:
        trained = open_to_predict(model, schema, values, terminal, top_k)
        return _predict(trained, data, None, lambda chunks: list(chain.from_iterable(chunks)), terminal, owns_process)


def predict_to_file(
    model: str,
    data: object,
    output: str,
    schema: object,
    values: Values,
    *,
    owns_process: bool,
    top_k: int | None = None,
) -> PredictionSummary:
    with catching_signals() as interruption, open_terminal(owns_process=owns_process) as terminal:
        trained = open_to_predict(model, schema, values, terminal, top_k)
        trained.in_columns, target = is_table(output), locate(output, trained.task.job.storage_options)
        return _predict(trained, data, target, partial(_write, output, target, interruption), terminal, owns_process)


def _write(output: str, target: AnyPath, interruption: Interruption, chunks: Chunks) -> PredictionSummary:
    summary = PredictionSummary(output=output, rows=0, errors=0, truncated=0, first_error=None)

    def counted() -> Iterator[OutputRows]:
        for chunk in chunks:
            interruption.raise_if_asked()
            errors = [row["error"] for row in chunk if "error" in row]
            summary["rows"] += len(chunk)
            summary["errors"] += len(errors)
            summary["truncated"] += sum("truncated" in row for row in chunk)
            summary["first_error"] = summary["first_error"] or next(iter(errors), None)
            yield chunk
        if 0 < summary["errors"] == summary["rows"]:  # Here, before the file takes an earlier one's place.
            raise UserError(f"no row could be predicted, so nothing was written; the first is {summary['first_error']}")

    write_output(target, counted())
    return summary


def _predict(
    trained: Trained,
    data: object,
    target: AnyPath | None,
    consume: Callable[[Chunks], _T],
    terminal: Terminal,
    owns_process: bool,
) -> _T:
    with ExitStack() as stack:
        job, files = trained.task.job, []
        on_pool = job.scaling.workers != "auto" and not isinstance(data, Texts)
        lines: Iterable[Line]
        if isinstance(data, Texts):
            lines = (Line(f"text {number}", text) for number, text in enumerate(data.texts, 1))
        elif isinstance(data, list) and not (paths_in(data) or on_pool):
            lines = (Line(f"data:{number}", line) for number, line in enumerate(as_lines(data, "data"), 1))
        else:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="raytrain-")))
            files = [file for source in as_sources(data, "data", scratch) for file in find_files(source, "INPUT", job)]
            lines = read_inputs(files, job, Path())
        if target:
            check_output(target, files)

        chunks: Chunks
        if on_pool or sum(stamp(file).size for file in files) > _BYTES_IN_PROCESS:
            from raytrain.cluster.model_pool import pool_for, predict_on_pool  # Ray takes seconds to import.
            from raytrain.cluster.preparing import in_a_task

            placement = stack.enter_context(pool_for(trained, terminal))

            def predict() -> _T:
                return consume(predict_on_pool(trained, files, placement))

            if not placement.embedded and all(isinstance(each, RemotePath) for each in (target, *files)):
                return in_a_task(predict)
            chunks = stack.enter_context(closing(predict_on_pool(trained, files, placement)))
        else:
            world = stack.enter_context(local_world(job, owns_process=owns_process))
            chunks = map(Predictor(trained, world.device), in_chunks(lines))
        return consume(stack.enter_context(closing(terminal.counting_rows(chunks))) if files else chunks)


def open_to_predict(model: str, schema: object, values: Values, terminal: Terminal, top_k: int | None) -> Trained:
    trained = open_trained(model, values, schema)
    if top_k is not None and not (type(top_k) is int and top_k > 0):
        raise UserError(f"--top-k: it should be a whole number above 0, not {top_k!r}")
    if top_k and (job := trained.task.job).spec.answer not in ("class", "choice", None):
        raise UserError(f"--top-k: it ranks labels or choices, and this model's task is {job.task}")
    trained.top_k = top_k
    if trained.is_off_schema:
        terminal.say(
            "Warning: this model was trained on one fixed schema, and may miss much with another. "
            "Leave out --schema, or train with extraction.augment.enabled=true."
        )
    return trained
