"""Counting repeated inputs, and those shared with training, in memory that does not grow with the corpus."""

import hashlib
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from raytrain.data.store import DUPLICATE, EXAMPLES_KEPT, SHARED, Split, place
from raytrain.storage.files import atomic
from raytrain.storage.paths import AnyPath

HASH_RANGE = 2**64
_ENTRY = np.dtype([("hash", np.uint64), ("line", np.int64), ("shard", np.int32)])
_ROWS_PER_BUCKET = 100_000
_MOST_BUCKETS = 512


def hash_input(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(orjson.dumps(value), digest_size=8).digest())


def write_hashes(shard: AnyPath, hashes_and_lines: Sequence[tuple[int, int]]) -> None:
    with atomic(shard.with_suffix(".hashes")) as draft:
        np.array([(*each, 0) for each in hashes_and_lines], _ENTRY).tofile(draft)


def read_hashes(shard: AnyPath) -> NDArray[Any]:
    return np.frombuffer(shard.with_suffix(".hashes").read_bytes(), _ENTRY)


def count_duplicates(folder: AnyPath, splits: dict[str, Split], inputs_recur: bool) -> dict[str, Split]:
    """Adds the counts to each split's findings. Equal hashes meet in one of many files, which are read singly."""
    buckets = min(sum(split.findings.rows for split in splits.values()) // _ROWS_PER_BUCKET + 1, _MOST_BUCKETS)
    with tempfile.TemporaryDirectory(prefix="raytrain-") as scratch:
        files = {
            name: [Path(scratch, f"{index}-{each}") for each in range(buckets)] for index, name in enumerate(splits)
        }
        for name, split in splits.items():
            _spill(folder, split, files[name])
        for bucket in range(buckets):
            training = np.fromfile(files["train"][bucket], _ENTRY)["hash"] if "train" in files else ()
            for name, split in splits.items():
                entries = np.fromfile(files[name][bucket], _ENTRY)
                repeats = np.delete(entries, np.unique(entries["hash"], return_index=True)[1])
                split.findings.duplicates += 0 if inputs_recur else _note(split, DUPLICATE, repeats)
                if name != "train":
                    split.findings.shared_with_train += _note(
                        split, SHARED, entries[np.isin(entries["hash"], training)]
                    )
    return splits


def _spill(folder: AnyPath, split: Split, files: Sequence[Path]) -> None:
    for index, shard in enumerate(split.shards):
        entries = read_hashes(folder / shard.name).copy()
        entries["shard"] = index
        buckets = entries["hash"] % len(files)
        for bucket, path in enumerate(files):
            with path.open("ab") as file:
                file.write(entries[buckets == bucket].tobytes())


def _note(split: Split, reason: str, entries: NDArray[np.void]) -> int:
    for _, line, shard in entries[:EXAMPLES_KEPT].tolist():
        split.findings.note(reason, place(split.shards[shard], line))
    return len(entries)
