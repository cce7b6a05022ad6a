"""The two passes of preparation, as pure functions of one shard that can run anywhere.

They are two because a row's length depends on the labels of the whole corpus.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import orjson

from raytrain.data.duplicates import hash_input, write_hashes
from raytrain.data.formats.jsonl import ByteRange, decode_line, read_lines
from raytrain.data.formats.spool import read_spool
from raytrain.data.formats.text import Fault
from raytrain.data.reader import Reader
from raytrain.data.records import Record, spelling, value_at
from raytrain.data.shares import Member, Shares
from raytrain.data.store import NOT_IN_TEXT, TRUNCATED, Findings, Shard, place, read_rows, write_lengths, write_rows
from raytrain.data.unread import Watched, unread_fields
from raytrain.errors import LabelNotInText, NeedsKey, RowError, RowLeftOut
from raytrain.job import Job
from raytrain.storage.files import write_json_lines
from raytrain.storage.paths import AnyPath

_MOST_REJECTED_BYTES = 2**20
_MOST_FIELDS_NAMED = 1000


class Measure(NamedTuple):
    tokens: int
    truncated: bool = False
    lost_labels: Sequence[tuple[str, str]] = ()
    """This has the reason and the label, for each label that the model cannot learn."""
    labels: Sequence[str] = ()
    """This has the name of each of the row's labels, lost or not."""
    remarks: Sequence[str] = ()
    """The row is counted and listed under each of these remarks."""
    windows: Sequence[tuple[object, int]] = ()
    """This has the record and the tokens of each piece that the row is cut into. Training takes them in its place."""
    needs: Mapping[str, int] = MappingProxyType({})
    """The row would lose nothing at these values of job keys, such as `model.max_length`, or at greater ones."""


class Measurer(Protocol):
    def measure(self, row: Any) -> Measure: ...


class RowFormat(Protocol):
    """The part of a task that preparation needs; see `Task` for each method."""

    job: Job

    def signature(self) -> object: ...
    def parse(self, record: dict[str, object]) -> object: ...
    def check_row(self, row: Any, split: str) -> None: ...
    def input_of(self, row: Any) -> object: ...
    def gather_labels(self, rows: Iterable[Any]) -> object: ...
    def merge_labels(self, parts: Iterable[Any], training: Any = None) -> object: ...
    def collator(self, labels: Any, *, training: bool) -> Measurer: ...


class Part(NamedTuple):
    """A byte range of one file, which becomes one shard."""

    split: str
    lines: ByteRange
    is_spool: bool
    shares: Shares | None
    """If the file serves several splits, this divides its rows among them."""


class Scanned(NamedTuple):
    findings: Findings
    """These count the rejected rows and the unread fields."""
    rows: int
    lines: int
    digest: str
    needs_key: bool
    signs: Counter[str]
    first_lines: dict[str, int]
    """Each sign is first seen on this line."""


def scan(task: RowFormat, reader: Reader, part: Part, shard: AnyPath) -> Scanned:
    """Validates a byte range. Its good rows become a shard, and its bad ones are listed beside it."""
    records, lines, rows, rejections = [], [], [], list[tuple[int, RowError, bytes | Fault]]()
    digest, unread, signs, first_lines = hashlib.sha256(), Counter[str](), Counter[str](), dict[str, int]()
    role, line = "train" if part.shares else part.split, 0
    lists_rejections = role == part.split  # Or a file that serves several splits would have them listed for each.
    for line, given in _numbered(part):
        if not given:
            continue
        try:
            decoded, record, stored = _read(given, reader, role)
            for sign in reader.signs_in(record) if lists_rejections else ():
                signs[sign] += 1
                first_lines.setdefault(sign, line)
            task.check_row(row := task.parse(watched := Watched(record)), role)
            if part.shares and part.shares.split_of(_unit(task, record, row)) != part.split:
                continue
        except RowError as error:
            rejections += [(line, error, given)] * lists_rejections
            continue
        rows.append(row)
        records.append(stored)
        lines.append(line)
        digest.update(stored)
        for name in unread_fields(decoded, watched, reader):
            unread[name] += 1
    write_rows(shard, records, lines)
    write_json_lines(shard.with_suffix(".labels"), [task.gather_labels(rows)])
    findings = Findings(unread_fields=Counter(dict(unread.most_common(_MOST_FIELDS_NAMED))))
    findings.lost_labels.update(NOT_IN_TEXT for _, error, _ in rejections if isinstance(error, LabelNotInText))
    _list_rejections(rejections, shard.with_suffix(".rejected"), findings)
    needs_key = any(isinstance(error, NeedsKey) for _, error, _ in rejections)
    return Scanned(findings, len(rows), 0 if part.is_spool else line, digest.hexdigest(), needs_key, signs, first_lines)


def survey(task: RowFormat, reader: Reader, part: Part) -> list[Member]:
    """Returns the good rows of a byte range, in the form in which shares are dealt from them."""
    members, trained = list[Member](), part.shares.trained if part.shares else None
    for _, given in _numbered(part):
        with suppress(RowError):  # `scan` lists it.
            _, record, _ = _read(given, reader, "train")
            task.check_row(row := task.parse(record), "train")
            label = record.get(reader.answer_field)
            label = None if isinstance(label, dict) else label  # No two rows have the same probabilities.
            names = [*map(spelling, label if isinstance(label, list) else [label])]
            was_trained = bool(trained and trained.holds(hash_input(task.input_of(row))))
            members.append((_unit(task, record, row), names, was_trained))
    return members


def _numbered(part: Part) -> Iterator[tuple[int, bytes | Fault]]:
    return read_spool(part.lines) if part.is_spool else enumerate(read_lines(part.lines), 1)


def _read(given: bytes | Fault, reader: Reader, split: str) -> tuple[Record, Record, bytes]:
    """Returns the record as its file has it, as the task is to parse it, and as it is stored."""
    if isinstance(given, Fault):
        raise (RowLeftOut if given.is_left_out else RowError)(given.reason)
    decoded, stored = decode_line(given)
    record = reader.read(decoded, split)
    return decoded, record, stored if record is decoded else orjson.dumps(record)


def _unit(task: RowFormat, record: Record, row: object) -> int:
    if not (field := task.job.data.group_by):
        return hash_input(task.input_of(row))
    if not (group := spelling(value_at(record, field))):
        raise RowError(f"the field '{field}' is missing or empty; data.group_by names it")
    return hash_input(group)


def _list_rejections(
    rejections: Sequence[tuple[int, RowError, bytes | Fault]], file: AnyPath, findings: Findings
) -> None:
    listed = []
    for line, error, row in rejections:
        reason, is_fault = str(error).encode(errors="backslashreplace").decode(), not isinstance(error, RowLeftOut)
        content = row.text.encode(errors="backslashreplace") if isinstance(row, Fault) else row
        shown = content[:_MOST_REJECTED_BYTES].decode(errors="backslashreplace")
        listed.append({"line": line, "reason": reason, "row": shown, "fault": is_fault})
        findings.rejected += 1
        findings.faults += is_fault
        findings.left_out.update([reason] * (not is_fault))
    write_json_lines(file, listed)


def measure(task: RowFormat, folder: AnyPath, shard: Shard, labels: object, split: str) -> tuple[Shard, Findings]:
    """Indexes a shard's lengths, and lists what the model's limits cost. A shard whose rows change gets a new name."""
    training = split == "train"
    collator, findings = task.collator(labels, training=training), Findings()
    records, lines, lengths, hashes, rejections = [], [], [], [], []
    lost: list[dict[str, str]] = []
    for stored in read_rows(folder / shard.name).slice(0, shard.rows).to_pylist():
        record, line = stored["record"], stored["line"]
        row = task.parse(orjson.loads(record))
        try:
            measured = collator.measure(row)
        except RowError as error:
            rejections.append((line, error, record))
            findings.needs |= Counter(error.needs)
            continue
        if measured.needs:
            findings.needs |= Counter(measured.needs)
        hashes.append((hash_input(task.input_of(row)), line))
        windows = [(orjson.dumps(window), tokens) for window, tokens in measured.windows if training]
        for piece, tokens in windows or [(record, measured.tokens)]:
            records.append(piece)
            lines.append(line)
            lengths.append(tokens)
        lost += _count(measured, place(shard, line), findings)
        findings.unlabelled += split == "test" and not _has_label(task, row)
    findings.rows = len(hashes)
    _list_rejections(rejections, (folder / shard.name).with_suffix(".unfit"), findings)
    if rejections or (training and findings.windowed):  # Not in place, as Ray may run this again.
        shard = shard.model_copy(update={"name": f"{shard.name}-cut", "rows": len(records)})
        write_rows(folder / shard.name, records, lines)
    write_lengths(folder / shard.name, lengths)
    write_hashes(folder / shard.name, hashes)
    write_json_lines((folder / shard.name).with_suffix(".losses"), lost)
    return shard, findings


def _has_label(task: RowFormat, row: object) -> bool:
    """Only the test split takes a row without one."""
    try:
        task.check_row(row, "validation")
    except RowError:
        return False
    return True


def _count(measured: Measure, where: str, findings: Findings) -> list[dict[str, str]]:
    """Adds the row to `findings`, and returns its lines for the list of lost labels."""
    findings.lengths[measured.tokens] += 1
    for name in measured.labels:
        findings.labels[name] += 1
        findings.label_places.setdefault(name, where)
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
