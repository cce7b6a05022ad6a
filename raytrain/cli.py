"""The command line: arguments in, one result or one message out."""

import atexit
import gc
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

import raytrain
from raytrain._errors import TrainingError, UserError
from raytrain._run_folder import RunFolder
from raytrain.job import Job
from raytrain.reporting._summary import summarise
from raytrain.reporting._text import printable

__all__ = ["main"]

_OBJECTS_PER_COLLECTION = 100_000

_app = typer.Typer(
    help="Fine-tune text models on Ray.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_Arguments = Annotated[
    list[str] | None,
    typer.Argument(metavar="[JOB.yaml] [key=value ...]", help="A job file, dotted overrides, or both."),
]
_Json = Annotated[bool, typer.Option("--json", help="Print the result object, and nothing else.")]


@_app.command("train")
def _train(arguments: _Arguments = None, as_json: _Json = False) -> None:
    """Train, select the best checkpoint, export it and test it."""
    _run(raytrain.train, arguments or [], as_json)


@_app.command("tune")
def _tune(arguments: _Arguments = None, as_json: _Json = False) -> None:
    """Search the learning rates, then export and test the winner."""
    _run(raytrain.tune, arguments or [], as_json)


@_app.command("check")
def _check(arguments: _Arguments = None, as_json: _Json = False) -> None:
    """Validate the job and its data, and print the plan. Trains nothing."""
    from raytrain.reporting._data import describe_check

    with _exiting_on_error():
        result = raytrain.check(_load(arguments or []))
    _print(json.dumps(result, indent=2) if as_json else "\n".join(describe_check(result)))


@_app.command("init")
def _init(
    data: Annotated[str, typer.Argument(metavar="DATA", help="A file, a glob, or a folder with the splits' files.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The job file to write.")] = Path("job.yaml"),
) -> None:
    """Write a commented job file that fits the data."""
    from raytrain.data._guess import guess_job

    with _exiting_on_error():
        text = guess_job(data)
        try:
            with output.open("x", encoding="utf-8", errors="surrogateescape") as file:
                file.write(text)
        except OSError as error:
            raise UserError(f"{output}: {error.strerror}; name another file with --output") from None
    _print(f"{text}\nWritten to {output}. Next: raytrain check {output}")


class _Command(StrEnum):
    TRAIN = "train"
    TUNE = "tune"


@_app.command("submit")
def _submit(
    command: _Command,
    address: Annotated[
        str,
        typer.Option(envvar="RAY_API_SERVER_ADDRESS", help="The cluster's dashboard, as in http://127.0.0.1:8265."),
    ],
    arguments: _Arguments = None,
    runtime_env: Annotated[Path | None, typer.Option(help="A Ray runtime environment, as YAML.")] = None,
    detach: Annotated[bool, typer.Option("--detach", help="Print the job's id, and do not follow it.")] = False,
) -> None:
    """Run train or tune on a cluster, through Ray's Jobs API."""
    from raytrain.cluster._submit import submit

    with _exiting_on_error():
        status = submit(command, _load(arguments or []), address, runtime_env, detach=detach)
    raise typer.Exit(status)


def _run(command: Callable[[Job], dict[str, Any]], arguments: list[str], as_json: bool) -> None:
    with _exiting_on_error():
        job = _load(arguments)
        result = command(job)
    _print(json.dumps(result, indent=2) if as_json else "\n".join(summarise(result, RunFolder.of(job))))


def _print(text: str) -> None:
    encoding = sys.stdout.encoding
    print(printable(text).encode(encoding, errors="backslashreplace").decode(encoding))


def _load(arguments: list[str]) -> Job:
    has_file = bool(arguments) and ("=" not in arguments[0] or Path(arguments[0]).is_file())
    return Job.load(arguments[0] if has_file else None, arguments[has_file:])


@contextmanager
def _exiting_on_error() -> Iterator[None]:
    try:
        yield
    except (UserError, TrainingError) as error:
        print(printable(f"Error: {error}"), file=sys.stderr)
        raise typer.Exit(2 if isinstance(error, UserError) else 1) from None
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on from the last checkpoint.", file=sys.stderr)
        raise typer.Exit(130) from None


def main() -> None:
    # Importing torch and transformers makes a million lasting objects. The collector would go through them many
    # times on the way, and again at exit.
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    atexit.register(gc.freeze)
    _app(prog_name="raytrain")
