"""A prepared corpus on disk: Arrow shards of opaque rows, an index of their lengths, and a manifest."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import BaseModel

from raytrain.data.findings import Findings
from raytrain.storage.files import atomic, cached
from raytrain.storage.paths import AnyPath

Ids = NDArray[np.int64]

MANIFEST = "manifest.json"
REJECTED = "rejected.jsonl"
LOSSES = "losses.jsonl"
_OPEN_SHARDS = 128


class Shard(BaseModel):
    name: str
    rows: int
    source: str
    lines_before: int
    entry: int = 0
    """Which of the split's entries in the job names its file."""


class Split(BaseModel):
    shards: list[Shard]
    labels: Any
    """The task's summary of the labels in this split and in the training split."""
    digest: str
    """Changes with the rows' content, and not with where or when their files were written."""
    findings: Findings

    @property
    def rows(self) -> int:
        """As the plan sees them: a training row that is cut into windows is several."""
        return sum(shard.rows for shard in self.shards)

    def shard_rows(self, entry: int) -> list[int]:
        return [shard.rows for shard in self.shards if shard.entry == entry]


@dataclass(frozen=True)
class Corpus:
    folder: AnyPath
    splits: dict[str, Split]

    def counts(self) -> dict[str, dict[str, Any]]:
        return {name: split.findings.summary() for name, split in self.splits.items()}


def write_rows(shard: AnyPath, records: Sequence[bytes], lines: Sequence[int]) -> None:
    # From buffers, since `pa.array` imports pandas, which takes half a second.
    offsets, numbers = np.cumsum([0, *map(len, records)], dtype=np.int64), np.array(lines, np.int64)
    columns = [
        pa.Array.from_buffers(kind, len(records), [None, *map(pa.py_buffer, buffers)])
        for kind, buffers in ((pa.large_binary(), [offsets, b"".join(records)]), (pa.int64(), [numbers]))
    ]
    table = pa.RecordBatch.from_arrays(columns, ["record", "line"])
    with atomic(shard.with_suffix(".arrow")) as draft, pa.ipc.new_file(str(draft), table.schema) as writer:
        writer.write_batch(table)


def read_rows(shard: AnyPath) -> Any:
    return pa.ipc.open_file(pa.memory_map(str(cached(shard.with_suffix(".arrow"))))).read_all()


def write_lengths(shard: AnyPath, lengths: Sequence[int]) -> None:
    with atomic(shard.with_suffix(".npy")) as draft:
        np.save(draft, np.array(lengths, np.int32))


class SplitReader:
    """Random access to a split by row id, which counts from 0 through its shards."""

    def __init__(self, corpus: Corpus, split: str) -> None:
        self._shards = corpus.splits[split].shards
        self._first_ids = np.cumsum([0, *(shard.rows for shard in self._shards)])
        paths = [corpus.folder / shard.name for shard in self._shards]
        self._rows = lru_cache(_OPEN_SHARDS)(lambda shard: read_rows(paths[shard]))
        self._lengths = lru_cache(_OPEN_SHARDS)(lambda shard: np.load(cached(paths[shard].with_suffix(".npy"))))

    def lengths(self, ids: Ids) -> Ids:
        return np.array([self._lengths(shard)[row] for shard, row in self._locate(ids)], np.int64)

    def records(self, ids: Ids) -> list[bytes]:
        return [self._rows(shard)["record"][row].as_py() for shard, row in self._locate(ids)]

    def places(self, ids: Ids) -> list[str]:
        """The `file:line` of each row."""
        return [place(self._shards[shard], self._rows(shard)["line"][row].as_py()) for shard, row in self._locate(ids)]

    def _locate(self, ids: Ids) -> list[tuple[int, int]]:
        shards = np.searchsorted(self._first_ids, ids, side="right") - 1
        return list(zip(shards.tolist(), (ids - self._first_ids[shards]).tolist(), strict=True))


def place(shard: Shard, line: int) -> str:
    return f"{shard.source}:{shard.lines_before + line}"
