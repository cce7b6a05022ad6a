"""The two passes of preparation, as pure functions of one shard that can run anywhere.

They are two because a row's length depends on the labels of the whole corpus.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol, TypedDict

import orjson

from raytrain.data.doubts import signs_in
from raytrain.data.duplicates import hash_input, write_hashes
from raytrain.data.formats.jsonl import ByteRange, decode_line, read_lines
from raytrain.data.formats.spool import read_spool
from raytrain.data.formats.text import Fault
from raytrain.data.preferences import with_chosen
from raytrain.data.records import Record, spelling, value_at, with_label_read
from raytrain.data.shares import Member, Shares
from raytrain.data.store import TRUNCATED, Findings, Shard, place, read_rows, write_lengths, write_rows
from raytrain.data.tools import from_tool
from raytrain.data.unread import UnreadFields, Watched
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
    """The reason and the label, for each label that the model cannot learn."""
    labels: Sequence[str] = ()
    """The name of each of the row's labels, lost or not."""
    remarks: Sequence[str] = ()
    """Whatever else such rows should be counted and listed for."""
    windows: Sequence[tuple[object, int]] = ()
    """The record and the tokens of each piece that the row is cut into. In training, they take its place."""
    needs: Mapping[str, int] = MappingProxyType({})
    """The least values of job keys, such as `model.max_length`, at which the row would lose nothing."""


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
    shares: Shares | None
    """If the file serves several splits, how its rows are divided among them."""


class Scanned(NamedTuple):
    rows: int
    lines: int
    digest: str
    rejected: int
    faults: int
    not_in_text: int
    needs_key: bool
    left_out: Counter[str]
    signs: Counter[str]
    first_lines: dict[str, int]
    """Of each sign."""
    unread_fields: Counter[str]


def scan(task: RowFormat, part: Part, shard: AnyPath) -> Scanned:
    """Validate a byte range. Its good rows become a shard, and its bad ones are listed beside it."""
    records, lines, rows, rejections = [], [], [], []
    digest, signs, first_lines = hashlib.sha256(), Counter[str](), dict[str, int]()
    unread, unread_in = Counter[str](), None if task.job.has_own_task else UnreadFields(task.job)
    line = not_in_text = needs_key = 0
    role = "train" if part.shares else part.split
    lists_rejections = role == part.split  # Or a file that serves several splits would have them listed for each.
    for line, given in _numbered(part):
        if not given:
            continue
        try:
            decoded, record, stored = _read(given, task.job, role)
            watched = Watched(record)
            for sign in signs_in(record, task.job) if lists_rejections else ():
                signs[sign] += 1
                first_lines.setdefault(sign, line)
            row = task.parse(watched if unread_in else record)
            task.check_row(row, role)
            if part.shares and part.shares.split_of(_unit(task, record, row)) != part.split:
                continue
        except RowError as error:
            if lists_rejections:
                rejections.append(_rejection(line, error, given))
                not_in_text += isinstance(error, LabelNotInText)
                needs_key += isinstance(error, NeedsKey)
            continue
        rows.append(row)
        records.append(stored)
        lines.append(line)
        digest.update(stored)
        for name in unread_in.of(decoded, watched) if unread_in else ():
            unread[name] += 1
    write_rows(shard, records, lines)
    write_json_lines(shard.with_suffix(".labels"), [task.gather_labels(rows)])
    write_json_lines(shard.with_suffix(".rejected"), rejections)
    left_out = Counter(bad["reason"] for bad in rejections if not bad["fault"])
    counts = len(rejections), len(rejections) - left_out.total(), not_in_text, bool(needs_key)
    unread = Counter(dict(unread.most_common(_MOST_FIELDS_NAMED)))
    lines_read = 0 if part.is_spool else line
    return Scanned(len(rows), lines_read, digest.hexdigest(), *counts, left_out, signs, first_lines, unread)


def survey(task: RowFormat, part: Part) -> list[Member]:
    """The good rows of a byte range, as shares are dealt from them."""
    members, trained = list[Member](), part.shares.trained if part.shares else None
    for _, given in _numbered(part):
        with suppress(RowError):  # `scan` lists it.
            _, record, _ = _read(given, task.job, "train")
            task.check_row(row := task.parse(record), "train")
            label = record.get(task.job.data.fields.label)
            names = [*map(spelling, label if isinstance(label, list) else [label])]
            was_trained = bool(trained and trained.holds(hash_input(task.input_of(row))))
            members.append((_unit(task, record, row), names, was_trained))
    return members


def _numbered(part: Part) -> Iterator[tuple[int, bytes | Fault]]:
    return read_spool(part.lines) if part.is_spool else enumerate(read_lines(part.lines), 1)


def _read(given: bytes | Fault, job: Job, split: str) -> tuple[Record, Record, bytes]:
    """The record as its file has it, as the task is to parse it, and as it is stored."""
    if isinstance(given, Fault):
        raise (RowLeftOut if given.is_left_out else RowError)(given.reason)
    decoded, stored = decode_line(given)
    record = decoded if job.has_own_task else from_tool(decoded, job)
    record = with_label_read(with_chosen(record, job) if job.task == "causal_lm" else record, job, split)
    return decoded, record, stored if record is decoded else orjson.dumps(record)


def _unit(task: RowFormat, record: Record, row: object) -> int:
    if not (field := task.job.data.group_by):
        return hash_input(task.input_of(row))
    if not (group := spelling(value_at(record, field))):
        raise RowError(f"the field '{field}' is missing or empty; data.group_by names it")
    return hash_input(group)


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
        findings.unlabelled += not (training or _has_label(task, row))
    findings.rows, findings.rejected = len(hashes), len(rejections)
    findings.faults = sum(bad["fault"] for bad in rejections)
    findings.left_out.update(bad["reason"] for bad in rejections if not bad["fault"])
    write_json_lines((folder / shard.name).with_suffix(".unfit"), rejections)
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
