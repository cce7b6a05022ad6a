"""Writing files and folders so that a reader sees all of one or none of it."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import orjson

_UNFINISHED = ".unfinished-"


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """A path at which to make a file or folder, which takes `target`'s place if the block succeeds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f"{_UNFINISHED}{uuid.uuid4().hex[:8]}-{target.name}")
    try:
        yield draft
        if draft.is_dir():
            remove(target)
        draft.replace(target)
    finally:
        remove(draft)


def remove(path: Path) -> None:
    if path.is_dir():
        # Renamed first, so that a kill leaves no half of a folder under its real name.
        shutil.rmtree(path.rename(path.with_name(f"{_UNFINISHED}{uuid.uuid4().hex[:8]}")))
    else:
        path.unlink(missing_ok=True)


def remove_unfinished(folder: Path) -> None:
    """Clear away what a killed process was writing below `folder`."""
    for path in list(folder.rglob(f"{_UNFINISHED}*")):
        remove(path)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, orjson.dumps(value, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE).decode())


def read_json(path: Path) -> Any:
    return orjson.loads(path.read_bytes())


def json_line(value: Any) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_APPEND_NEWLINE)


def append_line(path: Path, value: Any) -> None:
    with path.open("ab") as file:
        file.write(json_line(value))


def read_json_lines(path: Path) -> list[Any]:
    """What `append_line` wrote, but for a last line that a kill cut short."""
    return list(map(orjson.loads, path.read_bytes().split(b"\n")[:-1])) if path.exists() else []
