"""Turning a job's files into a prepared corpus, once for each corpus and tokenizer."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, starmap
from pathlib import Path
from typing import Any

import orjson
from filelock import FileLock

from raytrain._errors import UserError
from raytrain._files import atomic, json_line, read_json, write_json
from raytrain.data._jsonl import ByteRange, find_files, split_file
from raytrain.data._passes import FAULTS_SHOWN, Measured, RowFormat, Scanned, measure, scan
from raytrain.data._store import LOSSES, MANIFEST, REJECTED, Corpus, Shard, Split, place
from raytrain.job import Data

FORMAT = 1
# Shards decide the order of rows, so their size must not depend on the machine or the cluster.
RANGE_BYTES = 4 * 2**20

Starmap = Callable[[Callable[..., Any], Sequence[tuple[Any, ...]]], Iterable[Any]]


def prepare(data: Data, task: RowFormat, cache: Path, parallel_map: Starmap = starmap) -> Corpus:
    """The prepared corpus, from the cache if its files and the task's signature are unchanged."""
    sources = {"train": data.train, **_validation_sources(data), "test": data.test}
    files = {split: find_files(names, f"data.{split}") for split, names in sources.items() if names}
    stamps = {split: [_stamp(file) for file in paths] for split, paths in files.items()}
    folder = cache / _digest([FORMAT, RANGE_BYTES, stamps, data.limit, data.on_error, task.signature()])
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            small = sum(file.stat().st_size for paths in files.values() for file in paths) <= RANGE_BYTES
            with atomic(folder) as draft:
                draft.mkdir()
                # One range's worth of rows is done sooner than a cluster's tasks can start.
                splits = _build(data, files, task, draft, starmap if small else parallel_map)
                dumped = {name: split.model_dump() for name, split in splits.items()}
                write_json(draft / MANIFEST, {"format": FORMAT, "splits": dumped})
    return Corpus(folder=folder, splits=read_json(folder / MANIFEST)["splits"])


def named_validation_splits(data: Data) -> dict[str, str]:
    """The split of each named validation set. The first, which selects, is the split `validation`."""
    names = data.validation if isinstance(data.validation, dict) else ()
    return {name: f"validation.{name}" if index else "validation" for index, name in enumerate(names)}


def _validation_sources(data: Data) -> dict[str, list[str] | None]:
    if not isinstance(data.validation, dict):
        return {"validation": data.validation}
    return {split: data.validation[name] for name, split in named_validation_splits(data).items()}


def _stamp(file: Path) -> list[Any]:
    status = file.stat()
    return [ascii(file), ascii(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _digest(value: Any) -> str:
    return hashlib.sha256(orjson.dumps(value)).hexdigest()[:16]


def _build(data: Data, files: dict[str, list[Path]], task: RowFormat, folder: Path, run: Starmap) -> dict[str, Split]:
    parts = [
        (split, part._replace(path=file.resolve()), str(file))
        for split, paths in files.items()
        for file in paths
        for part in split_file(file, RANGE_BYTES)
    ]
    scans = list(run(scan, [(task, part, folder / f"{index:06d}") for index, (_, part, _) in enumerate(parts)]))
    shards = list(_number_lines(parts, scans))

    rejected = sum(scanned.rejected for scanned in scans)
    if rejected and data.on_error == "fail":
        faults = (f"{bad['at']}: {bad['reason']}" for bad in _rejections(folder, shards))
        raise _bad_rows(faults, rejected, "\nMend them, or leave them out with data.on_error=skip.")
    with (folder / REJECTED).open("wb") as file:
        file.writelines(map(json_line, _rejections(folder, shards)))

    splits: dict[str, Split] = {}
    for name in files:
        own = [index for index, (split, _, _) in enumerate(parts) if split == name]
        kept = _first_rows([shards[index] for index in own], data.limit if name == "train" else None)
        if not kept:
            first = next(_rejections(folder, [shards[index] for index in own]), None)
            cause = f"; the first bad one is {first['at']}: {first['reason']}" if first else ""
            raise UserError(f"data.{name}: no usable row in {', '.join(map(str, files[name]))}{cause}")
        trained = [splits["train"].labels] if splits else []
        splits[name] = Split(
            shards=kept,
            labels=task.merge_labels([*trained, *(scans[index].labels for index in own)]),
            digest=_digest([scans[index].digest for index in own]),
            rejected=sum(scans[index].rejected for index in own),
        )
    _measure_splits(splits, task, folder, run)
    return splits


def _number_lines(parts: Sequence[tuple[str, ByteRange, str]], scans: Sequence[Scanned]) -> Iterator[Shard]:
    lines_before = 0
    for index, ((_, part, source), scanned) in enumerate(zip(parts, scans, strict=True)):
        lines_before = lines_before if part.start else 0
        printable = source.encode(errors="surrogateescape").decode(errors="replace")
        yield Shard(name=f"{index:06d}", rows=scanned.rows, source=printable, lines_before=lines_before)
        lines_before += scanned.lines


def _rejections(folder: Path, shards: Iterable[Shard]) -> Iterator[dict[str, str]]:
    for shard in shards:
        for line in (folder / shard.name).with_suffix(".rejected").read_bytes().splitlines():
            bad = orjson.loads(line)
            yield {"at": place(shard, bad.pop("line")), **bad}


def _first_rows(shards: Sequence[Shard], limit: int | None) -> list[Shard]:
    remaining = limit or sum(shard.rows for shard in shards)
    kept = []
    for shard in shards:
        if rows := min(shard.rows, remaining):
            kept.append(shard.model_copy(update={"rows": rows}))
            remaining -= rows
    return kept


def _measure_splits(splits: dict[str, Split], task: RowFormat, folder: Path, run: Starmap) -> None:
    owned = [(name, split, shard) for name, split in splits.items() for shard in split.shards]
    calls = [(task, folder, shard, split.labels, name == "train") for name, split, shard in owned]
    results: list[Measured] = list(run(measure, calls))
    if count := sum(measured.fault_count for measured in results):
        raise _bad_rows((fault for measured in results for fault in measured.faults), count, "")
    with (folder / LOSSES).open("wb") as losses:
        for (_, split, shard), measured in zip(owned, results, strict=True):
            split.truncated += measured.truncated
            split.lost_labels = dict(Counter(split.lost_labels) + measured.lost_labels)
            losses.write((folder / shard.name).with_suffix(".losses").read_bytes())


def _bad_rows(faults: Iterable[str], total: int, advice: str) -> UserError:
    shown = "".join(f"\n  {fault}" for fault in islice(faults, FAULTS_SHOWN))
    more = f"\n  ... and {total - FAULTS_SHOWN:,} more" if total > FAULTS_SHOWN else ""
    return UserError(f"{total:,} bad row{'s' * (total > 1)}:{shown}{more}{advice}")
