"""The terminal during a run: raytrain's own few lines."""

import os
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import (
    AbstractContextManager,
    ExitStack,
    contextmanager,
    nullcontext,
    redirect_stderr,
    redirect_stdout,
    suppress,
)
from datetime import timedelta
from pathlib import Path
from typing import Any, TextIO

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from raytrain.reporting.mirror import mirrored
from raytrain.reporting.printing import printable, shortened
from raytrain.storage.paths import AnyPath

_WAITING_SHARE = 0.1
_WAITING_LINES = 3
_FORMS = {
    "loss": "loss {:.4g}",
    "encoder_lr": "encoder_lr {:.2e}",
    "head_lr": "head_lr {:.2e}",
    "grad_norm": "norm {:.3g}",
    "loss_scale": "scale {:g}",
    "skipped_steps": "{} skipped",
    "reader_wait_seconds": "wait {:.3f} s",
    "step_seconds": "{:.3f} s/step",
    "rows_per_step": "{:,.1f} rows/step",
    "rows_per_second": "{:,.1f} rows/s",
    "tokens_per_second": "{:,.0f} tokens/s",
    "padding_share": "{:.0%} padding",
}


def plain_console(file: TextIO) -> Console:
    """Users' text is never taken for markup, and a `file:line` is never wrapped."""
    return Console(file=file, markup=False, highlight=False, emoji=False, soft_wrap=True)


class Terminal:
    def __init__(self, console: Console, log: TextIO) -> None:
        self._console = console
        self._log = log

    def say(self, message: str, *, in_a_terminal: bool = True) -> None:
        """Without `in_a_terminal`, it is left to a live display where there is one."""
        if in_a_terminal or not self._console.is_terminal:
            self._console.print(printable(message))
        self._write_log(message)

    def _write_log(self, message: str) -> None:
        with suppress(OSError):  # A full disk is the checkpoint's to report, and must not hide that report.
            print(message, file=self._log)

    def showing(self, render: Callable[[], RenderableType], *, transient: bool = False) -> AbstractContextManager[Any]:
        """Keeps what `render` returns up to date at the foot of a terminal."""
        if not self._console.is_terminal:
            return nullcontext()
        options = {"redirect_stdout": False, "redirect_stderr": False, "transient": transient}
        return Live(console=self._console, get_renderable=render, refresh_per_second=2, **options)  # type: ignore[arg-type]

    def counting_rows(self, chunks: Iterable[list[Any]]) -> Generator[list[Any], None, None]:
        rows = 0
        with self.showing(lambda: f"{rows:,} rows", transient=True):
            for chunk in chunks:
                rows += len(chunk)
                yield chunk

    @contextmanager
    def training_progress(self, steps: int, metric: str) -> Iterator[Callable[[dict[str, Any]], None]]:
        """A function that shows a line of `metrics.jsonl`: on a bar, or as text where there is no terminal."""
        columns = BarColumn(bar_width=24), MofNCompleteColumn(), TextColumn("{task.description}")
        live = self._console.is_terminal
        bar = Progress(*columns)
        task = bar.add_task("starting the workers", total=steps)

        waiting_lines = 0

        def show(line: dict[str, Any]) -> None:
            nonlocal waiting_lines
            if line.get("resumed"):
                bar.update(task, completed=line["resumed"])
                self.say(f"Going on from step {line['resumed']:,}")
            if "notice" in line:
                self.say(line["notice"])
            if "step" not in line:
                return
            head = f"step {line['step']:,}/{steps:,}"
            if "validation" in line:
                self.say(f"{head}  {_validation_figures(line, metric)}")
                for sample in line["validation"].get("samples", ()):
                    self.say("".join(f"\n  {name:>10}: {shortened(text)}" for name, text in sample.items())[1:])
                return
            left = f"{timedelta(seconds=round((steps - line['step']) * line['step_seconds']))} left"
            in_full = f"{head}  {_training_figures(line)}  {left}"
            if live:
                brief = f"loss {line['loss']:.4g}  {line['rows_per_second']:,.1f} rows/s  {left}"
                bar.update(task, completed=line["step"], description=brief)
                self._write_log(in_full)
            else:
                self.say(in_full)
            if waiting_lines < _WAITING_LINES:  # It stays there once the warning is given.
                share = line["reader_wait_seconds"] / line["step_seconds"]
                waiting_lines = waiting_lines + 1 if share > _WAITING_SHARE else 0
                if waiting_lines == _WAITING_LINES:
                    self.say(f"Warning: workers wait for data {share:.0%} of the time; raise scaling.collators")

        with self.showing(bar.get_renderable):
            yield show


def _training_figures(line: Mapping[str, Any]) -> str:
    figures = [form.format(line[name]) for name, form in _FORMS.items() if line.get(name) is not None]
    figures += [f"{line[name] / 2**30:.2f} GiB {name.split('_')[1]}" for name in line if name.startswith("peak_")]
    return "  ".join(figures)


def _validation_figures(line: Mapping[str, Any], metric: str) -> str:
    sets = line.get("validation_sets") or {"validation": line["validation"]}
    # A set may lack the kind of label that the selection metric scores.
    shown = {name: metric if metric in scores else "loss" for name, scores in sets.items()}
    return "  ".join(f"{name} {figure} {sets[name][figure]:.4f}" for name, figure in shown.items())


@contextmanager
def output_sent_to(log_path: AnyPath) -> Iterator[Terminal]:
    """Redirects the file descriptors too, since Ray's C++ core and child processes write to those."""
    with ExitStack() as stack:
        local = stack.enter_context(mirrored(log_path))
        log = stack.enter_context(local.open("a", buffering=1, encoding="utf-8", errors="backslashreplace"))
        screen = sys.stderr
        for descriptor in (1, 2):
            saved = stack.enter_context(os.fdopen(os.dup(descriptor), "w", errors="backslashreplace"))
            if descriptor == 2 and sys.stderr is sys.__stderr__:  # A notebook has a stream of its own.
                screen = saved
            _flush()
            os.dup2(log.fileno(), descriptor)
            stack.callback(os.dup2, saved.fileno(), descriptor)
        stack.callback(_flush)
        if screen is sys.stderr:
            stack.enter_context(redirect_stdout(log))
            stack.enter_context(redirect_stderr(log))
        yield Terminal(plain_console(screen), log)


@contextmanager
def quiet() -> Iterator[Terminal]:
    """For a command without a folder. What the libraries print is dropped."""
    with output_sent_to(Path(os.devnull)) as terminal:
        yield terminal


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
