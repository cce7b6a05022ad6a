"""Turning a job's files into a prepared corpus, once for each corpus and tokenizer."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from itertools import islice, starmap
from pathlib import Path
from typing import Any

import orjson
from filelock import FileLock

from raytrain._errors import UserError
from raytrain._files import atomic, json_line, read_json, remove, write_json
from raytrain._storage import AnyPath, stamp
from raytrain.data._jsonl import ByteRange, find_files, split_file
from raytrain.data._parallel import join, with_targets
from raytrain.data._passes import FAULTS_SHOWN, Measured, RowFormat, Scanned, measure, scan
from raytrain.data._store import LOSSES, MANIFEST, REJECTED, Corpus, Shard, Split, place
from raytrain.job import Data, Job

FORMAT = 1
# Shards decide the order of rows, so their size must not depend on the machine or the cluster.
RANGE_BYTES = 4 * 2**20

Starmap = Callable[[Callable[..., Any], Sequence[tuple[Any, ...]]], Iterable[Any]]


def prepare(job: Job, task: RowFormat, cache: AnyPath, parallel_map: Starmap = starmap) -> Corpus:
    """The prepared corpus, from the cache if its files and the task's signature are unchanged."""
    data, files = job.data, split_files(job)
    read = {split: with_targets(files[split], data) for split in files}
    stamps = {split: [(ascii(file), ascii(file.absolute()), *stamp(file)) for file in read[split]] for split in read}
    folder = cache / _digest([FORMAT, RANGE_BYTES, stamps, data.limit, data.on_error, task.signature()])
    # Remote storage has no lock, but two that prepare one corpus at once write the same bytes.
    with FileLock(folder.with_suffix(".lock")) if isinstance(folder, Path) else nullcontext():
        if not (folder / MANIFEST).exists():
            # One range's worth of rows is done sooner than a cluster's tasks can start.
            small = sum(size for each in stamps.values() for _, _, size, _ in each) <= RANGE_BYTES
            try:
                splits = _build(data, files, task, folder, starmap if small else parallel_map)
            except UserError:
                remove(folder)
                raise
            dumped = {name: split.model_dump() for name, split in splits.items()}
            write_json(folder / MANIFEST, {"format": FORMAT, "splits": dumped})
    return Corpus(folder, {name: Split(**split) for name, split in read_json(folder / MANIFEST)["splits"].items()})


def split_files(job: Job) -> dict[str, list[AnyPath]]:
    sources = {"train": job.data.train, **_validation_sources(job.data), "test": job.data.test}
    ending = job.data.parallel[0] if job.data.parallel else None
    return {
        split: find_files(names, f"data.{split}", job.storage_options, ending)
        for split, names in sources.items()
        if names
    }


def named_validation_splits(data: Data) -> dict[str, str]:
    """The split of each named validation set. The first, which selects, is the split `validation`."""
    names = data.validation if isinstance(data.validation, dict) else ()
    return {name: f"validation.{name}" if index else "validation" for index, name in enumerate(names)}


def _validation_sources(data: Data) -> dict[str, list[str] | None]:
    if not isinstance(data.validation, dict):
        return {"validation": data.validation}
    return {split: data.validation[name] for name, split in named_validation_splits(data).items()}


def _digest(value: Any) -> str:
    return hashlib.sha256(orjson.dumps(value)).hexdigest()[:16]


def _build(
    data: Data, files: dict[str, list[AnyPath]], task: RowFormat, folder: AnyPath, run: Starmap
) -> dict[str, Split]:
    parts = list(_ranges(data, files, folder))
    scans = list(
        run(scan, [(task, part, split, folder / f"{index:06d}") for index, (split, part, _) in enumerate(parts)])
    )
    shards = list(_number_lines(parts, scans))

    rejected = sum(scanned.rejected for scanned in scans)
    if (count := sum(scanned.faults for scanned in scans)) and data.on_error == "fail":
        faults = (f"{bad['at']}: {bad['reason']}" for bad in _rejections(folder, shards) if bad["fault"])
        raise _bad_rows(faults, count, "\nMend them, or leave them out with data.on_error=skip.")
    with atomic(folder / REJECTED) as draft, draft.open("wb") as file:
        file.writelines(map(json_line, _rejections(folder, shards if rejected else ())))

    splits: dict[str, Split] = {}
    for name in files:
        own = [index for index, (split, _, _) in enumerate(parts) if split == name]
        kept = _first_rows([shards[index] for index in own], data.limit if name == "train" else None)
        if not kept:
            first = next(_rejections(folder, [shards[index] for index in own]), None)
            cause = f"; the first bad one is {first['at']}: {first['reason']}" if first else ""
            raise UserError(f"data.{name}: no usable row in {', '.join(map(str, files[name]))}{cause}")
        splits[name] = Split(
            shards=kept,
            labels=task.merge_labels(
                (scans[index].labels for index in own), splits["train"].labels if splits else None
            ),
            digest=_digest([scans[index].digest for index in own]),
            rejected=sum(scans[index].rejected for index in own),
        )
    _measure_splits(splits, task, folder, run)
    return splits


def _ranges(data: Data, files: dict[str, list[AnyPath]], folder: AnyPath) -> Iterator[tuple[str, ByteRange, str]]:
    """Each range with its split, and with the name of the user's file."""
    for split, paths in files.items():
        for index, file in enumerate(paths):
            rows = folder / f"{split}-{index}.jsonl" if data.parallel else file
            if data.parallel:
                join(file, data, rows)
            yield from ((split, part, str(file)) for part in split_file(rows.absolute(), RANGE_BYTES))


def _number_lines(parts: Sequence[tuple[str, ByteRange, str]], scans: Sequence[Scanned]) -> Iterator[Shard]:
    lines_before = 0
    for index, ((_, part, source), scanned) in enumerate(zip(parts, scans, strict=True)):
        lines_before = lines_before if part.start else 0
        printable = source.encode(errors="surrogateescape").decode(errors="replace")
        yield Shard(name=f"{index:06d}", rows=scanned.rows, source=printable, lines_before=lines_before)
        lines_before += scanned.lines


def _rejections(folder: AnyPath, shards: Iterable[Shard]) -> Iterator[dict[str, str]]:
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


def _measure_splits(splits: dict[str, Split], task: RowFormat, folder: AnyPath, run: Starmap) -> None:
    owned = [(name, split, shard) for name, split in splits.items() for shard in split.shards]
    calls = [(task, folder, shard, split.labels, name == "train") for name, split, shard in owned]
    results: list[Measured] = list(run(measure, calls))
    if count := sum(measured.fault_count for measured in results):
        raise _bad_rows((fault for measured in results for fault in measured.faults), count, "")
    with atomic(folder / LOSSES) as draft, draft.open("wb") as losses:
        for (_, split, shard), measured in zip(owned, results, strict=True):
            split.truncated += measured.truncated
            split.lost_labels = dict(Counter(split.lost_labels) + measured.lost_labels)
            split.remarks = dict(Counter(split.remarks) + measured.remarks)
            if measured.truncated or measured.lost_labels or measured.remarks:
                losses.write((folder / shard.name).with_suffix(".losses").read_bytes())


def _bad_rows(faults: Iterable[str], total: int, advice: str) -> UserError:
    shown = "".join(f"\n  {fault}" for fault in islice(faults, FAULTS_SHOWN))
    more = f"\n  ... and {total - FAULTS_SHOWN:,} more" if total > FAULTS_SHOWN else ""
    return UserError(f"{total:,} bad row{'s' * (total > 1)}:{shown}{more}{advice}")
