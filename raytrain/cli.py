"""The command line: arguments in, one result or one message out."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import raytrain
from raytrain._errors import TrainingError, UserError
from raytrain.job import Job
from raytrain.reporting._summary import summarise

__all__ = ["main"]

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


def _run(command: Callable[[Job], dict[str, Any]], arguments: list[str], as_json: bool) -> None:
    has_file = bool(arguments) and ("=" not in arguments[0] or Path(arguments[0]).is_file())
    try:
        result = command(Job.load(arguments[0] if has_file else None, arguments[has_file:]))
    except (UserError, TrainingError) as error:
        print(f"Error: {error}", file=sys.stderr)
        raise typer.Exit(2 if isinstance(error, UserError) else 1) from None
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on from the last checkpoint.", file=sys.stderr)
        raise typer.Exit(130) from None
    text = json.dumps(result, indent=2) if as_json else "\n".join(summarise(result))
    encoding = sys.stdout.encoding
    print(text.encode(encoding, errors="backslashreplace").decode(encoding))


def main() -> None:
    _app(prog_name="raytrain")
