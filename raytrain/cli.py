"""The command line: arguments in, one result or one message out. A command is imported once its arguments are read."""

import atexit
import gc
import glob
import json
import math
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from enum import StrEnum
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

import raytrain
from raytrain.commands import runs
from raytrain.errors import TrainingError, UserError
from raytrain.job import Job
from raytrain.job.keys import Values, dotted_fields
from raytrain.job.yaml_file import parse_override, read_schema
from raytrain.reporting.status import describe_leftovers, describe_status, tabulate_runs
from raytrain.reporting.terminal import printable
from raytrain.storage.control import STOPPED_ON_REQUEST, StoppedOnRequest
from raytrain.storage.origin import stored_job
from raytrain.storage.paths import as_typed, in_ray_job
from raytrain.storage.run_folder import RunFolder

__all__ = ["main"]

_OBJECTS_PER_COLLECTION = 100_000
_T = TypeVar("_T")

_app = typer.Typer(
    help="Fine-tune text models, on one machine or a Ray cluster. Start with: raytrain init YOUR_DATA",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


@contextmanager
def _exiting_on_error(after_interrupt: str = "", when_stopped: int = 130) -> Iterator[None]:
    try:
        yield
    except (UserError, TrainingError) as error:
        print(printable(as_typed(f"Error: {error}")), file=sys.stderr)
        raise typer.Exit(2 if isinstance(error, UserError) else 1) from None
    except StoppedOnRequest:
        print(STOPPED_ON_REQUEST + after_interrupt, file=sys.stderr)
        raise typer.Exit(when_stopped) from None
    except KeyboardInterrupt:
        print(f"Interrupted.{after_interrupt}", file=sys.stderr)
        raise typer.Exit(130) from None


def _command(name: str, panel: str | None = None) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Registers a command whose errors end in one message and an exit status."""
    return lambda function: _app.command(name, rich_help_panel=panel)(_exiting_on_error()(function))


def _path(metavar: str, description: str) -> Any:
    """Declares an argument for which the shell completes paths and job keys."""
    return typer.Argument(metavar=metavar, help=description, autocompletion=_complete)


def _complete(incomplete: str) -> list[str]:
    paths = (path + "/" * Path(path).is_dir() for path in glob.glob(glob.escape(incomplete) + "*"))  # noqa: PTH207
    keys = (f"{key}=" for key, field in dotted_fields(Job) if field.description and incomplete)
    return sorted(each for each in (*paths, *keys) if each.startswith(incomplete))


_Arguments = Annotated[
    list[str] | None, _path("JOB.yaml key=value", "A job file, keys such as train.epochs=5, or both.")
]
_Model = Annotated[str, _path("MODEL", "A run's folder, a checkpoint, a model's folder or a hub id.")]
_Run = Annotated[str, _path("RUN", "A run's or a sweep's folder: a path or a URI.")]
_Storage = Annotated[str, _path("STORAGE", "The folder with the runs: a path or a URI.")]
_StopIsSuccess = Annotated[
    bool, typer.Option("--stop-is-success", help="Exit with 0 after raytrain stop, so that a scheduler does not retry.")
]
_Json = Annotated[bool, typer.Option("--json", help="Print only the result, as JSON.")]
_Schema = Annotated[str | None, typer.Option(help="For extraction: a JSON or YAML file with the gliner2 schema.")]
_TopK = Annotated[int | None, typer.Option(min=1, help="Return only this many of the best labels, not every score.")]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"raytrain {version('raytrain')}")
        raise typer.Exit


@_app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


@_command("train")
def _train(arguments: _Arguments = None, as_json: _Json = False, stop_is_success: _StopIsSuccess = False) -> None:
    """Train a model, then save and test its best checkpoint. Repeat the command to resume."""
    _train_or_tune(_Command.TRAIN, arguments or [], as_json, stop_is_success)


@_command("tune")
def _tune(arguments: _Arguments = None, as_json: _Json = False, stop_is_success: _StopIsSuccess = False) -> None:
    """Search for the best rates, or the best model in tune.minutes, then save and test the winner."""
    _train_or_tune(_Command.TUNE, arguments or [], as_json, stop_is_success)


@_command("check")
def _check(
    arguments: _Arguments = None,
    as_json: _Json = False,
    write_splits: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Also write each split's rows to this folder.")
    ] = None,
) -> None:
    """Check the job and its data, and show the training plan, without training."""
    from raytrain.reporting.summary import describe_check

    job = _load(arguments or [])
    from raytrain.commands.check import check

    result = check(job, owns_process=True, write_splits=write_splits)
    _show(result, describe_check, as_json)


@_command("init")
def _init(
    data: Annotated[str, typer.Argument(metavar="DATA", help="A data file, a glob, or a folder of data files.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="key=value", help="task or data keys to set, such as data.test=0.1."),
    ] = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The job file to write.")] = Path("job.yaml"),
) -> None:
    """Guess the task from your data, and write a job file for it."""
    from raytrain.init.job_text import guess_job

    text = guess_job(data, dict(parse_override(each, Job) for each in overrides or ()))
    try:
        with output.open("x", encoding="utf-8", errors="surrogateescape") as file:
            file.write(text)
    except OSError as error:
        raise UserError(f"{output}: {error.strerror}; name another file with --output") from None
    _print(f"{text}\nWritten to {output}. Next: raytrain check {output}")


@_command("evaluate", "Trained models")
def _evaluate(
    model: _Model,
    arguments: Annotated[
        list[str] | None,
        _path("DATA key=value", "Files of labelled rows. By default, the run's test set, or else its validation set."),
    ] = None,
    validation: Annotated[
        str | None,
        typer.Option(
            help="For extraction and multi-label models: labelled rows on which to choose the confidence threshold. "
            "By default, the run's validation set."
        ),
    ] = None,
    mistakes: Annotated[
        str | None, typer.Option(help="List the wrong rows in this .csv, .jsonl or .parquet file.")
    ] = None,
    by: Annotated[str | None, typer.Option(metavar="COLUMN", help="Also score the rows of each of its values.")] = None,
    fail_under: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[METRIC=]SCORE", help="Exit with 3 if the main score, or the one named, is lower than this."
        ),
    ] = None,
    as_json: _Json = False,
) -> None:
    """Score a model on labelled rows, with 95% confidence intervals."""
    from raytrain.reporting.summary import describe_evaluation

    sources, overrides = _sources_and_overrides(arguments or [])
    least = dict(map(_read_gate, fail_under or ()))
    from raytrain.commands.evaluate import evaluate

    result = evaluate(
        model, sources or None, validation, overrides, owns_process=True, mistakes=mistakes, by=by, least=least
    )
    _show(result, describe_evaluation, as_json)
    if result.get("fell_short"):
        raise typer.Exit(3)


def _read_gate(given: str) -> tuple[str | None, float]:
    name, _, score = given.rpartition("=")
    with suppress(ValueError):
        if math.isfinite(least := float(score)):
            return name.strip() or None, least
    raise UserError(f"--fail-under: give a number, as in 0.9 or macro_f1=0.8, not '{given}'")


@_command("predict", "Trained models")
def _predict(
    model: _Model,
    arguments: Annotated[list[str] | None, _path("INPUT key=value", "Files of rows to predict.")] = None,
    output: Annotated[
        str | None, typer.Option("--output", "-o", help="The .jsonl, .csv or .parquet file to write.")
    ] = None,
    text: Annotated[
        list[str] | None, typer.Option(help="Predict this text and print the answer, instead of reading INPUT.")
    ] = None,
    schema: _Schema = None,
    top_k: _TopK = None,
    as_json: _Json = False,
) -> None:
    """Predict each row of a file, or a single text."""
    from raytrain.reporting.summary import describe_predictions

    sources, overrides = _sources_and_overrides(arguments or [])
    if not ((sources and output and not text) or (text and not sources and not output)):
        raise UserError("give INPUT and --output, or --text alone")
    asked = read_schema(schema) if schema else None
    from raytrain.commands.predict import Texts, predict_rows, predict_to_file

    if output:
        summary = predict_to_file(model, sources, output, asked, overrides, owns_process=True, top_k=top_k)
        _show(summary, describe_predictions, as_json)
        return
    for row in predict_rows(model, Texts(text or []), asked, overrides, owns_process=True, top_k=top_k):
        if "error" in row:
            raise UserError(row["error"])
        readable = json.dumps(row, ensure_ascii=False)  # The terminal's escapes are not JSON's.
        print(readable if _for_terminal(readable) == readable else json.dumps(row))


@_command("compare", "Trained models")
def _compare(
    arguments: Annotated[list[str], _path("RUN RUN key=value", "The others are compared with the first.")],
    data: Annotated[
        list[str] | None, typer.Option(help="Labelled rows. By default, the runs' common test or validation set.")
    ] = None,
    as_json: _Json = False,
) -> None:
    """Show runs side by side, and whether they differ by more than chance."""
    from raytrain.reporting.comparison import describe_comparison

    models, overrides = _sources_and_overrides(arguments)
    from raytrain.commands.compare import compare

    result = compare(models, data or None, overrides, owns_process=True)
    _show(result, describe_comparison, as_json)


@_command("serve", "Trained models")
def _serve(
    model: _Model,
    arguments: Annotated[list[str] | None, _path("key=value", "Job keys, such as scaling.workers=4.")] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on; 0 picks a free one.")] = 8000,
    max_bytes: Annotated[int, typer.Option(min=1, help="The largest request body, in bytes.")] = 2**20,
    max_queue: Annotated[int, typer.Option(min=1, help="The most rows that may wait for an answer.")] = 1024,
    no_auth: Annotated[
        bool, typer.Option("--no-auth", help="Listen beyond this machine without RAYTRAIN_SERVE_TOKEN.")
    ] = False,
    schema: _Schema = None,
    top_k: _TopK = None,
) -> None:
    """Serve a model over HTTP, at POST /predict."""
    overrides = dict(parse_override(each, Job) for each in arguments or [])
    asked = read_schema(schema) if schema else None
    from raytrain.commands.serve import Options, open_server

    options = Options(host, port, max_bytes, max_queue, asked, top_k, no_auth)
    with open_server(model, options, overrides, owns_process=True) as server:
        server.run()


class _Format(StrEnum):
    ONNX = "onnx"


@_command("export", "Trained models")
def _export(
    model: _Model,
    folder: Annotated[str, _path("FOLDER", "A new or empty folder: a path or a URI.")],
    arguments: Annotated[list[str] | None, _path("key=value", "Job keys, such as model.threshold=0.3.")] = None,
    _: Annotated[_Format, typer.Option("--format", case_sensitive=False, help="What to write.")] = _Format.ONNX,
    int8: Annotated[bool, typer.Option("--int8", help="A quarter of the size, and faster on a CPU.")] = False,
    validation: Annotated[
        str | None, typer.Option(help="Labelled rows on which to check it. By default, the run's validation set.")
    ] = None,
    as_json: _Json = False,
) -> None:
    """Write a model as ONNX, and compare its score, size and speed with the original's."""
    from raytrain.reporting.onnx_card import describe_export

    overrides = dict(parse_override(each, Job) for each in arguments or [])
    from raytrain.commands.export import export

    _show(export(model, folder, validation, overrides, int8=int8, owns_process=True), describe_export, as_json)


@_command("report", "Runs")
def _report(run: Annotated[str, _path("RUN", "A run's or a sweep's folder.")]) -> None:
    """Write report.html, also for a run that is still going."""
    _print(raytrain.report(run))


@_command("schema", "Editors")
def _schema() -> None:
    """Print the job's JSON Schema, for editors."""
    _print(json.dumps(Job.model_json_schema(), indent=2))


class _Command(StrEnum):
    TRAIN = "train"
    TUNE = "tune"


@_command("submit", "Runs")
def _submit(
    command: _Command,
    address: Annotated[
        str,
        typer.Option(envvar="RAY_API_SERVER_ADDRESS", help="The cluster's dashboard, as in http://127.0.0.1:8265."),
    ],
    arguments: _Arguments = None,
    runtime_env: Annotated[Path | None, typer.Option(help="A Ray runtime environment, as YAML.")] = None,
    detach: Annotated[
        bool, typer.Option("--detach", help="Print the job's id, and return once the run has begun.")
    ] = False,
) -> None:
    """Run train or tune on a cluster, through Ray's Jobs API."""
    from raytrain.commands.submit import submit

    raise typer.Exit(submit(command, _load(arguments or []), address, runtime_env, detach=detach))


@_command("list", "Runs")
def _list(storage: _Storage = "runs", as_json: _Json = False) -> None:
    """List the runs in a folder, the latest first."""
    _show(runs.list_runs(storage), tabulate_runs, as_json)


@_command("status", "Runs")
def _status(run: _Run, as_json: _Json = False) -> None:
    """Show a run's progress, and what it is waiting for."""
    _show(runs.status(runs.find_run(run)), describe_status, as_json)


@_command("logs", "Runs")
def _logs(
    run: _Run,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the run ends.")] = False,
    everything: Annotated[bool, typer.Option("--all", help="Include the output of Ray and other libraries.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print each line as a JSON object.")] = False,
) -> None:
    """Print a run's output."""
    for line in runs.logs(runs.find_run(run), follow=follow, everything=everything):
        print(json.dumps({"line": line}) if as_json else _for_terminal(line), flush=True)


@_command("stop", "Runs")
def _stop(run: _Run, as_json: _Json = False) -> None:
    """Save a checkpoint and stop a run. To resume, repeat the command that started it."""
    with _exiting_on_error(" The run will still stop."):
        status = runs.stop(runs.find_run(run))
    _show(status, describe_status, as_json)


@_command("fetch", "Runs")
def _fetch(
    run: _Run,
    folder: Annotated[
        Path | None, typer.Argument(metavar="FOLDER", help="Where to copy them. By default, the run's name.")
    ] = None,
    as_json: _Json = False,
) -> None:
    """Copy a finished run's model, report and result to this machine."""
    files, warnings = runs.fetch(runs.find_run(run), folder)
    for warning in warnings:
        print(printable(warning), file=sys.stderr)
    _print(json.dumps({"files": files}, indent=2) if as_json else "\n".join(files))


@_command("clean", "Runs")
def _clean(
    storage: _Storage = "runs",
    yes: Annotated[bool, typer.Option("--yes", help="Delete the listed files.")] = False,
    checkpoints: Annotated[
        bool, typer.Option("--checkpoints", help="Include the checkpoints of finished runs.")
    ] = False,
    as_json: _Json = False,
) -> None:
    """List the files that no run needs, and with --yes delete them."""
    from raytrain.commands.clean import clean

    found = clean(storage, checkpoints=checkpoints, removes=yes)
    _show(found, partial(describe_leftovers, removed=yes), as_json)


def _train_or_tune(command: _Command, arguments: list[str], as_json: bool, stop_is_success: bool) -> None:
    from raytrain.reporting.summary import summarise

    when_stopped = 0 if stop_is_success or in_ray_job() else 130  # Ray shows any other status as a failed job.
    with _exiting_on_error(" Run the same command again to resume from the last checkpoint.", when_stopped):
        job = _load(arguments)
        from raytrain.cluster.session import fork_server

        with fork_server(job.task):  # Now, so that it imports while this process does.
            if command == _Command.TRAIN:
                from raytrain.commands.train import train as run
            else:
                from raytrain.commands.tune import tune as run
            result = run(job, owns_process=True)
    _show(result, partial(summarise, folder=RunFolder.of(job)), as_json)


def _show(result: _T, describe: Callable[[_T], Iterable[str]], as_json: bool) -> None:
    _print(json.dumps(result, indent=2, default=asdict) if as_json else "\n".join(describe(result)))


def _print(text: str) -> None:
    print(_for_terminal(text))


def _for_terminal(text: str) -> str:
    return printable(text).encode(sys.stdout.encoding, errors="backslashreplace").decode(sys.stdout.encoding)


def _load(arguments: list[str]) -> Job:
    has_file = bool(arguments) and not _is_override(arguments[0])
    if has_file and (job := stored_job(arguments[0], arguments[1:])):
        return job
    return Job.load(arguments[0] if has_file else None, arguments[has_file:])


def _sources_and_overrides(arguments: list[str]) -> tuple[list[str], Values]:
    sources = [each for each in arguments if not _is_override(each)]
    return sources, dict(parse_override(each, Job) for each in arguments if _is_override(each))


def _is_override(argument: str) -> bool:
    """A path may hold an equals sign too."""
    key, equals, _ = argument.partition("=")
    return bool(equals) and "/" not in key and not os.path.exists(argument)  # noqa: PTH110 - it may be too long for one


def main() -> None:
    # Importing torch and transformers makes a million lasting objects. The collector would go through them many
    # times on the way, and again at exit.
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    atexit.register(gc.freeze)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # As Ctrl-C does, it leaves no half-written file.
    _app(prog_name="raytrain")
