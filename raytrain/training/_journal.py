"""`metrics.jsonl`, written as the run goes."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from raytrain._files import json_line, read_json_lines, write_bytes
from raytrain._run_folder import RunFolder

Report = Callable[[dict[str, Any]], None]
"""Is handed each line of the journal, and each `{"notice": text}` for the user."""


class Journal:
    """Lines that a resumed run will write again are dropped. Remote storage cannot append, so it is sent the whole."""

    def __init__(self, folder: RunFolder, resumed_step: int) -> None:
        self._path = folder.metrics
        kept = read_json_lines(self._path) if resumed_step else []
        self._lines = [json_line(line) for line in kept if line["step"] <= resumed_step]
        self._sender = ThreadPoolExecutor(1, "journal")
        self._sending: Future[None] | None = None
        self._one_at_a_time = threading.Lock()
        self._send()

    def append(self, line: dict[str, Any]) -> None:
        if isinstance(self._path, Path):
            with self._path.open("ab") as file:
                file.write(json_line(line))
            return
        self._lines.append(json_line(line))
        if not self._sending or self._sending.done():  # A failure here shows in `flush`, before it can matter.
            self._sending = self._sender.submit(self._send)

    def flush(self) -> None:
        if not isinstance(self._path, Path):
            self._send()

    def _send(self) -> None:
        with self._one_at_a_time:
            write_bytes(self._path, b"".join(self._lines))
