"""The two passes of preparation, as pure functions of one shard that can run anywhere.

They are two because a row's length depends on the labels of the whole corpus.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypedDict

import orjson

from raytrain.data.duplicates import HASH_RANGE, hash_input, write_hashes
from raytrain.data.formats.jsonl import ByteRange, decode_line, read_lines
from raytrain.data.formats.spool import read_spool
from raytrain.data.formats.text import Fault
from raytrain.data.store import TRUNCATED, Findings, Shard, place, read_rows, write_lengths, write_rows
from raytrain.errors import LabelNotInText, RowError, RowLeftOut
from raytrain.storage.files import write_json_lines
from raytrain.storage.paths import AnyPath

_MOST_REJECTED_BYTES = 2**20


class Measure(NamedTuple):
    tokens: int
    truncated: bool = False
    lost_labels: Sequence[tuple[str, str]] = ()
    """The reason and the label, for each label that the model cannot learn."""
    labels: Sequence[str] = ()
    """The name of each of the row's labels, lost or not."""
    remarks: Sequence[str] = ()
    """Whatever else such rows should be counted and listed for."""
    windows: Sequence[tuple[object, int]] = ()
    """The record and the tokens of each piece that the row is cut into. In training, they take its place."""


class Measurer(Protocol):
    def measure(self, row: Any) -> Measure: ...


class RowFormat(Protocol):
    """The part of a task that preparation needs; see `Task` for each method."""

    def signature(self) -> object: ...
    def parse(self, record: dict[str, object]) -> object: ...
    def check_row(self, row: Any, split: str) -> None: ...
    def input_of(self, row: Any) -> object: ...
    def gather_labels(self, rows: Iterable[Any]) -> object: ...
    def merge_labels(self, parts: Iterable[Any], training: Any = None) -> object: ...
    def collator(self, labels: Any, *, training: bool) -> Measurer: ...


class _Rejection(TypedDict):
    line: int
    reason: str
    row: str
    fault: bool


class Part(NamedTuple):
    """What becomes one shard."""

    split: str
    lines: ByteRange
    is_spool: bool
    held_out: float
    """If the file serves both training and validation, the share of its inputs that goes to validation."""


class Scanned(NamedTuple):
    rows: int
    lines: int
    digest: str
    rejected: int
    faults: int
    not_in_text: int


def scan(task: RowFormat, part: Part, shard: AnyPath) -> Scanned:
    """Validate a byte range. Its good rows become a shard, and its bad ones are listed beside it."""
    records, lines, rows, rejections = [], [], [], []
    digest = hashlib.sha256()
    line = not_in_text = 0
    for line, given in _numbered(part):
        if not given:
            continue
        try:
            if isinstance(given, Fault):
                raise RowError(given.reason)
            record, stored = decode_line(given)
            row = task.parse(record)
            task.check_row(row, part.split)
        except RowError as error:
            if part.split == "train" or not part.held_out:  # Or it would be listed twice.
                rejections.append(_rejection(line, error, given))
                not_in_text += isinstance(error, LabelNotInText)
            continue
        if part.held_out and (hash_input(task.input_of(row)) < part.held_out * HASH_RANGE) == (part.split == "train"):
            continue
        rows.append(row)
        records.append(stored)
        lines.append(line)
        digest.update(stored)
    write_rows(shard, records, lines)
    write_json_lines(shard.with_suffix(".labels"), [task.gather_labels(rows)])
    write_json_lines(shard.with_suffix(".rejected"), rejections)
    faults = sum(bad["fault"] for bad in rejections)
    return Scanned(len(rows), 0 if part.is_spool else line, digest.hexdigest(), len(rejections), faults, not_in_text)


def _numbered(part: Part) -> Iterator[tuple[int, bytes | Fault]]:
    return read_spool(part.lines) if part.is_spool else enumerate(read_lines(part.lines), 1)


def _rejection(line: int, error: RowError, row: bytes | Fault) -> _Rejection:
    content = row.text.encode(errors="backslashreplace") if isinstance(row, Fault) else row
    return {
        "line": line,
        "reason": str(error).encode(errors="backslashreplace").decode(),
        "row": content[:_MOST_REJECTED_BYTES].decode(errors="backslashreplace"),
        "fault": not isinstance(error, RowLeftOut),
    }


def measure(task: RowFormat, folder: AnyPath, shard: Shard, labels: object, training: bool) -> tuple[Shard, Findings]:
    """Index a shard's lengths, and list what the model's limits cost. If that changes its rows, it gets a new name."""
    collator, findings = task.collator(labels, training=training), Findings()
    records, lines, lengths, hashes, rejections = [], [], [], [], []
    lost: list[dict[str, str]] = []
    for stored in read_rows(folder / shard.name).slice(0, shard.rows).to_pylist():
        record, line = stored["record"], stored["line"]
        row = task.parse(orjson.loads(record))
        try:
            measured = collator.measure(row)
        except RowError as error:
            rejections.append(_rejection(line, error, record))
            continue
        hashes.append((hash_input(task.input_of(row)), line))
        windows = [(orjson.dumps(window), tokens) for window, tokens in measured.windows if training]
        for piece, tokens in windows or [(record, measured.tokens)]:
            records.append(piece)
            lines.append(line)
            lengths.append(tokens)
        lost += _count(measured, place(shard, line), findings)
    findings.rows, findings.rejected = len(hashes), len(rejections)
    findings.faults = sum(bad["fault"] for bad in rejections)
    write_json_lines((folder / shard.name).with_suffix(".unfit"), rejections)
    if rejections or (training and findings.windowed):  # Not in place, as Ray may run this again.
        shard = shard.model_copy(update={"name": f"{shard.name}-cut", "rows": len(records)})
        write_rows(folder / shard.name, records, lines)
    write_lengths(folder / shard.name, lengths)
    write_hashes(folder / shard.name, hashes)
    write_json_lines((folder / shard.name).with_suffix(".losses"), lost)
    return shard, findings


def _count(measured: Measure, where: str, findings: Findings) -> list[dict[str, str]]:
    """Adds the row to `findings`, and returns its lines for the list of lost labels."""
    findings.lengths[measured.tokens] += 1
    for name in measured.labels:
        findings.labels[name] += 1
    if not (measured.truncated or measured.windows or measured.lost_labels or measured.remarks):
        return []
    findings.truncated += measured.truncated
    findings.windowed += bool(measured.windows)
    findings.lost_labels += Counter(reason for reason, _ in measured.lost_labels)
    findings.remarks.update(measured.remarks)
    lost = [{"at": where, "reason": reason} for reason in [TRUNCATED] * measured.truncated + [*measured.remarks]]
    lost += [{"at": where, "reason": reason, "label": label} for reason, label in measured.lost_labels]
    for line in lost:
        findings.note(line["reason"], where, line.get("label"))
    return lost
