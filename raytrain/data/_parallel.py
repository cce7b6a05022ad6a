"""Two text files whose lines correspond, as rows with a source and a target."""

import codecs
from collections.abc import Iterator, Sequence
from itertools import zip_longest

import orjson

from raytrain._errors import UserError
from raytrain._files import atomic
from raytrain._storage import AnyPath
from raytrain.job import Data


def with_targets(files: Sequence[AnyPath], data: Data) -> list[AnyPath]:
    """Every file that is read for these."""
    return [*files, *(_target_file(file, data) for file in files if data.parallel)]


def _target_file(source: AnyPath, data: Data) -> AnyPath:
    source_ending, target_ending = data.parallel or ("", "")
    if not source.name.endswith(source_ending):
        raise UserError(f"{source}: with data.parallel, name the source files, which end in '{source_ending}'")
    target = source.parent / (source.name.removesuffix(source_ending) + target_ending)
    if not target.exists():
        raise UserError(f"data.parallel: {source} has no {target.name} beside it")
    return target


def join(source: AnyPath, data: Data, joined: AnyPath) -> None:
    """Write the pairs as JSONL, line for line. Bytes that are not UTF-8 stay, for their row to be rejected."""
    target = _target_file(source, data)
    names = orjson.dumps(data.fields.source), orjson.dumps(data.fields.target)
    sources = targets = 0
    with atomic(joined) as draft, draft.open("wb") as file:
        for left, right in zip_longest(_lines(source), _lines(target)):
            sources, targets = sources + (left is not None), targets + (right is not None)
            row = b"{%b:%b,%b:%b}" % (names[0], _quoted(left), names[1], _quoted(right)) if left or right else b""
            file.write(row + b"\n")
    if sources != targets:
        raise UserError(f"data.parallel: {source} has {sources:,} lines, but {target} has {targets:,}")


def _lines(path: AnyPath) -> Iterator[bytes]:
    with path.open("rb") as file:
        for line in file:
            yield line.removeprefix(codecs.BOM_UTF8).strip()


def _quoted(line: bytes | None) -> bytes:
    return orjson.dumps((line or b"").decode("latin-1")).decode().encode("latin-1")
