"""`metrics.jsonl`, written as the run goes."""

from collections.abc import Callable
from typing import Any

from raytrain._files import append_line, atomic, json_line, read_json_lines
from raytrain._run_folder import RunFolder

Report = Callable[[dict[str, Any]], None]


def open_journal(folder: RunFolder, resumed_step: int, report: Report) -> Report:
    """A function that appends a line and reports it. Lines that a resumed run will write again are dropped."""
    path = folder.metrics
    lines = read_json_lines(path) if resumed_step else []
    with atomic(path) as draft:
        draft.write_bytes(b"".join(json_line(line) for line in lines if line["step"] <= resumed_step))

    def write(line: dict[str, Any]) -> None:
        append_line(path, line)
        report(line)

    return write
