"""`metrics.jsonl`, written as the run goes."""

from collections.abc import Callable
from typing import Any

import orjson

from raytrain._files import atomic, json_line
from raytrain._run_folder import RunFolder

Report = Callable[[dict[str, Any]], None]


def open_journal(folder: RunFolder, resumed_step: int, report: Report) -> Report:
    """A function that appends a line and reports it. Lines that a resumed run will write again are dropped."""
    path = folder.metrics
    # What follows the last line feed is empty, or a line that a kill cut short.
    lines = path.read_bytes().split(b"\n")[:-1] if resumed_step and path.exists() else []
    with atomic(path) as draft:
        draft.write_bytes(b"".join(line + b"\n" for line in lines if orjson.loads(line)["step"] <= resumed_step))

    def write(line: dict[str, Any]) -> None:
        with path.open("ab") as file:
            file.write(json_line(line))
        report(line)

    return write
