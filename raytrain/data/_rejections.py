"""The rows that preparation rejects, and whether they stop the job."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import orjson

from raytrain._errors import UserError
from raytrain._files import write_json_lines
from raytrain._storage import AnyPath
from raytrain.data._store import REJECTED, Shard, place
from raytrain.job import Data

_SHOWN = 5


class Rejections:
    def __init__(self, folder: AnyPath, data: Data) -> None:
        self._folder = folder
        self._data = data
        self._lists: list[tuple[str, Shard, str]] = []
        self._faults = Counter[str]()

    def add(self, split: str, shard: Shard, suffix: str, rejected: int, faults: int) -> None:
        """A pass has listed so many rows beside the shard."""
        self._lists += [(split, shard, suffix)] if rejected else []
        self._faults[split] += faults

    def check(self, good_rows: Mapping[str, int]) -> None:
        if self._faults.total() and not any(good_rows.values()):
            raise self._error(None, "No row fits: check the task and data.fields, which raytrain init can guess.")
        if self._faults.total() and self._data.on_error == "fail":
            raise self._error(None, "Mend them, or leave them out with data.on_error=skip.")
        for split, faults in (+self._faults).items():
            held_out = good_rows["validation"] if split == "train" and isinstance(self._data.validation, float) else 0
            if (share := faults / (faults + good_rows[split] + held_out)) > self._data.max_rejected:
                limit = f"data.max_rejected={self._data.max_rejected:g}"
                raise self._error(split, f"That is {share:.1%} of data.{split}, which is more than {limit} allows.")

    def first_of(self, split: str) -> str:
        """A clause for an error."""
        first = next(self._read(split), None)
        return f"; the first bad one is {first['at']}: {first['reason']}" if first else ""

    def write(self) -> None:
        write_json_lines(self._folder / REJECTED, self._read(None))

    def _read(self, only: str | None) -> Iterator[dict[str, Any]]:
        for split, shard, suffix in self._lists:
            if only in (None, split):
                for bad in map(orjson.loads, (self._folder / shard.name).with_suffix(suffix).read_bytes().splitlines()):
                    yield {"at": place(shard, bad.pop("line")), **bad}

    def _error(self, split: str | None, advice: str) -> UserError:
        total = self._faults[split] if split else self._faults.total()
        faults = (f"\n  {bad['at']}: {bad['reason']}" for bad in self._read(split) if bad["fault"])
        more = f"\n  ... and {total - _SHOWN:,} more" if total > _SHOWN else ""
        return UserError(f"{total:,} bad row{'s' * (total > 1)}:{''.join(islice(faults, _SHOWN))}{more}\n{advice}")
