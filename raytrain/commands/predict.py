"""`raytrain predict`: in this process where Ray would only add its start-up, else on a pool of actors."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from raytrain.data.inputs import Line, as_lines, as_sources, in_chunks, names_files, read_inputs
from raytrain.data.sources import find_files
from raytrain.errors import UserError
from raytrain.inference.output import check_output, write_output
from raytrain.inference.predictor import Predictor
from raytrain.inference.trained import Trained, open_trained
from raytrain.reporting.terminal import Terminal, quiet
from raytrain.storage.paths import AnyPath, locate, stamp
from raytrain.training.world import local_world

_BYTES_IN_PROCESS = 8 * 2**20
_Chunk = list[dict[str, Any]]


def predict_texts(model: str, texts: Sequence[str], schema: Any, values: Mapping[str, Any]) -> _Chunk:
    lines = [Line(f"text {number}", text) for number, text in enumerate(texts, 1)]
    with quiet() as terminal:
        return [row for chunk in _in_process(_open(model, schema, values, terminal), in_chunks(lines)) for row in chunk]


def predict_rows(model: str, data: Any, schema: Any, values: Mapping[str, Any]) -> _Chunk:
    with quiet() as terminal, _predicting(_open(model, schema, values, terminal), data, terminal) as chunks:
        return [row for chunk in chunks for row in chunk]


def predict_to_file(model: str, data: Any, output: str, schema: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    summary: dict[str, Any] = {"output": output, "rows": 0, "errors": 0, "truncated": 0, "first_error": None}

    def counted(chunks: Iterable[_Chunk]) -> Iterator[_Chunk]:
        for chunk in chunks:
            errors = [row["error"] for row in chunk if "error" in row]
            summary["rows"] += len(chunk)
            summary["errors"] += len(errors)
            summary["truncated"] += sum("truncated" in row for row in chunk)
            summary["first_error"] = summary["first_error"] or next(iter(errors), None)
            yield chunk
        if 0 < summary["errors"] == summary["rows"]:  # Here, before the file takes an earlier one's place.
            raise UserError(f"no row could be predicted, so nothing was written; the first is {summary['first_error']}")

    with quiet() as terminal:
        trained = _open(model, schema, values, terminal)
        check_output(path := locate(output, trained.task.job.storage_options))
        with _predicting(trained, data, terminal, path) as chunks:
            write_output(path, counted(chunks))
    return summary


def _open(model: str, schema: Any, values: Mapping[str, Any], terminal: Terminal) -> Trained:
    trained = open_trained(model, {"extraction.windows": True, **values}, schema)
    if trained.is_off_schema:
        terminal.say(
            "Warning: this model was trained on one unvaried schema, and may miss much under another. "
            "Leave out --schema, or train with extraction.augment.enabled=true."
        )
    return trained


@contextmanager
def _predicting(
    trained: Trained, data: Any, terminal: Terminal, output: AnyPath | None = None
) -> Iterator[Iterable[_Chunk]]:
    job = trained.task.job
    asks_for_pool = job.scaling.workers != "auto"
    if isinstance(data, list) and not (names_files(data) or asks_for_pool):
        lines = (Line(f"data:{number}", line) for number, line in enumerate(as_lines(data, "data"), 1))
        yield _in_process(trained, in_chunks(lines))
        return
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="raytrain-")))
        files = [file for source in as_sources(data, "data", scratch) for file in find_files(source, "INPUT", job)]
        if output and str(output.absolute()) in (str(file.absolute()) for file in files):
            raise UserError(f"--output: {output} is also an input; name another file")
        if asks_for_pool or sum(stamp(file).size for file in files) > _BYTES_IN_PROCESS:
            from raytrain.cluster.model_pool import predict_on_pool  # Ray takes seconds to import.

            chunks: Iterable[_Chunk] = stack.enter_context(closing(predict_on_pool(trained, files, terminal.say)))
        else:
            chunks = _in_process(trained, in_chunks(read_inputs(files, job, Path())))
        yield stack.enter_context(closing(terminal.counting_rows(chunks)))


def _in_process(trained: Trained, chunks: Iterable[list[Line]]) -> Iterator[_Chunk]:
    return map(Predictor(trained, local_world(trained.task.job).device), chunks)
