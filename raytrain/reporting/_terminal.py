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

        waiting_lines = 0

        def show(line: dict[str, Any]) -> None:
            nonlocal waiting_lines
            head = f"step {line['step']:,}/{steps:,}"
            if "validation" in line:
                self.say(f"{head}  {_validation_figures(line, metric)}")
                return
            left = f"{timedelta(seconds=round((steps - line['step']) * line['step_seconds']))} left"
            in_full = f"{head}  {_training_figures(line)}  {left}"
            if live:
                brief = f"loss {line['loss']:.4g}  {line['rows_per_second']:,.1f} rows/s  {left}"
                bar.update(task, completed=line["step"], description=brief, refresh=True)
                print(in_full, file=self._log)
            else:
                self.say(in_full)
            if waiting_lines < _WAITING_LINES:  # It stays there once the warning is given.
                share = line["reader_wait_seconds"] / line["step_seconds"]
                waiting_lines = waiting_lines + 1 if share > _WAITING_SHARE else 0
                if waiting_lines == _WAITING_LINES:
                    self.say(f"Warning: workers wait for data {share:.0%} of the time; raise scaling.collators")

        with ExitStack() as stack:
            if live:
                stack.enter_context(bar)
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
