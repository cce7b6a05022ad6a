"""The terminal during a run: raytrain's own few lines, while all other output goes to the log."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from datetime import timedelta
from pathlib import Path
from typing import Any, TextIO

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn


def plain_console(file: TextIO) -> Console:
    """Users' text is never taken for markup, and a `file:line` is never wrapped."""
    return Console(file=file, markup=False, highlight=False, emoji=False, soft_wrap=True)


class Terminal:
    def __init__(self, console: Console, log: TextIO) -> None:
        self._console = console
        self._log = log

    def say(self, message: str) -> None:
        self._console.print(message)
        print(message, file=self._log)

    def show_data(self, counts: Mapping[str, Mapping[str, Any]], folder: Path) -> None:
        self.say("Rows: " + ", ".join(f"{split['rows']:,} {name}" for name, split in counts.items()))
        for name, split in counts.items():
            if split["rejected"]:
                self.say(f"Warning: {name}: {split['rejected']:,} bad rows left out; see {folder / 'rejected.jsonl'}")
            losses = [f"{count:,} labels {reason}" for reason, count in split["lost_labels"].items()]
            losses += [f"{split['truncated']:,} texts cut short"] if split["truncated"] else []
            if losses:
                self.say(f"Warning: {name}: {', '.join(losses)}; see {folder / 'losses.jsonl'}")

    @contextmanager
    def training_progress(self, steps: int, done: int, metric: str) -> Iterator[Callable[[dict[str, Any]], None]]:
        """A function that shows a line of `metrics.jsonl`: on a bar, or as text where there is no terminal."""
        columns = BarColumn(bar_width=24), MofNCompleteColumn(), TextColumn("{task.description}")
        live = self._console.is_terminal
        bar = Progress(
            *columns, console=self._console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
        )
        task = bar.add_task("starting the workers", total=steps, completed=done)

        def show(line: dict[str, Any]) -> None:
            head = f"step {line['step']:,}/{steps:,}"
            if "validation" in line:
                self.say(f"{head}  validation {metric} {line['validation'][metric]:.4f}")
                return
            left = timedelta(seconds=round((steps - line["step"]) * line["step_seconds"]))
            figures = f"loss {line['loss']:.4g}  {line['rows_per_second']:,.1f} rows/s  {left} left"
            if live:
                bar.update(task, completed=line["step"], description=figures, refresh=True)
                print(f"{head}  {figures}", file=self._log)
            else:
                self.say(f"{head}  {figures}")

        with ExitStack() as stack:
            if live:
                stack.enter_context(bar)
            yield show


@contextmanager
def output_sent_to(log_path: Path) -> Iterator[Terminal]:
    """Redirects the file descriptors too, since Ray's C++ core and child processes write to those."""
    with ExitStack() as stack:
        log = stack.enter_context(log_path.open("a", buffering=1, encoding="utf-8", errors="backslashreplace"))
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


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
