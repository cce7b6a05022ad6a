"""The two passes of preparation, as pure functions of one shard that can run anywhere.

They are two because a row's length depends on the labels of the whole corpus.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from raytrain._errors import RowError, RowLeftOut
from raytrain._files import atomic, json_line
from raytrain._storage import AnyPath
from raytrain.data._jsonl import ByteRange, decode_record, read_lines
from raytrain.data._store import Shard, place, read_rows, write_lengths, write_rows

FAULTS_SHOWN = 5


class Measure(NamedTuple):
    tokens: int
    truncated: bool = False
    lost_labels: Sequence[tuple[str, str]] = ()
    """The reason and the label, for each label that the model cannot learn."""
    labels: Sequence[str] = ()
    """The name of each of the row's labels, lost or not."""
    remarks: Sequence[str] = ()
    """Whatever else such rows should be counted and listed for."""


class Measurer(Protocol):
    def measure(self, row: Any) -> Measure: ...


class RowFormat(Protocol):
    """The part of a task that preparation needs; see `Task` for each method."""

    def signature(self) -> Any: ...
    def parse(self, record: dict[str, Any]) -> Any: ...
    def check_row(self, row: Any, split: str) -> None: ...
    def gather_labels(self, rows: Iterable[Any]) -> Any: ...
    def merge_labels(self, parts: Iterable[Any], training: Any = None) -> Any: ...
    def collator(self, labels: Any, *, training: bool) -> Measurer: ...


class Scanned(NamedTuple):
    rows: int
    lines: int
    labels: Any
    digest: str
    rejected: int
    faults: int
    """The rejected rows that are bad, and not just meant to be left out."""


class Measured(NamedTuple):
    truncated: int
    lost_labels: Counter[str]
    remarks: Counter[str]
    faults: list[str]
    fault_count: int


def scan(task: RowFormat, part: ByteRange, split: str, shard: AnyPath) -> Scanned:
    """Validate a byte range. Its good rows become a shard, and its bad ones are listed beside it."""
    records, lines, rows = [], [], []
    digest = hashlib.sha256()
    line = rejected = faults = 0
    with atomic(shard.with_suffix(".rejected")) as draft, draft.open("wb") as rejections:
        for line, record in enumerate(read_lines(part), 1):
            if not record:
                continue
            try:
                row = task.parse(decode_record(record))
                task.check_row(row, split)
            except RowError as error:
                rejected, faults = rejected + 1, faults + (fault := not isinstance(error, RowLeftOut))
                text = record.decode(errors="backslashreplace")
                rejections.write(json_line({"line": line, "reason": str(error), "row": text, "fault": fault}))
            else:
                rows.append(row)
                records.append(record)
                lines.append(line)
                digest.update(record)
    write_rows(shard, records, lines)
    return Scanned(len(rows), line, task.gather_labels(rows), digest.hexdigest(), rejected, faults)


def measure(task: RowFormat, folder: AnyPath, shard: Shard, labels: Any, training: bool) -> Measured:
    """Write a shard's index of lengths, and list beside it what the model's limits cost."""
    path = folder / shard.name
    collator = task.collator(labels, training=training)
    lengths, faults = [], []
    truncated = 0
    lost_labels, remarks = Counter[str](), Counter[str]()
    with atomic(path.with_suffix(".losses")) as draft, draft.open("wb") as losses:
        for stored in read_rows(path).slice(0, shard.rows).to_pylist():
            where = place(shard, stored["line"])
            try:
                measured = collator.measure(task.parse(decode_record(stored["record"])))
            except RowError as error:
                faults.append(f"{where}: {error}")
                continue
            lengths.append(measured.tokens)
            if measured.truncated:
                truncated += 1
                losses.write(json_line({"at": where, "reason": "text cut by model.max_length"}))
            for reason, label in measured.lost_labels:
                lost_labels[reason] += 1
                losses.write(json_line({"at": where, "reason": reason, "label": label}))
            remarks.update(measured.remarks)
            losses.writelines(json_line({"at": where, "reason": remark}) for remark in measured.remarks)
    write_lengths(path, lengths)
    return Measured(truncated, lost_labels, remarks, faults[:FAULTS_SHOWN], len(faults))
