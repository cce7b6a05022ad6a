"""Each machine's copies of remote files. Past a size, those that have gone unused the longest are removed."""

import hashlib
import os
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from filelock import FileLock

from raytrain.errors import UserError
from raytrain.storage.files import copy, remove
from raytrain.storage.paths import AnyPath, files_below, stamp

_SECONDS_IN_USE = 600
"""A copy that was asked for so lately may be about to be opened."""


def cached(source: AnyPath) -> Path:
    """A local path with the content of `source`, which is fetched once for each machine."""
    if isinstance(source, Path):
        return source
    versions = [(str(file), stamp(file)) for file in (files_below(source) if source.is_dir() else [source])]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "raytrain")
    folder = cache / hashlib.sha256(repr([source.query, versions]).encode()).hexdigest()[:24]
    with FileLock(folder / ".lock"):
        os.utime(folder)
        if not (folder / source.name).exists():
            copy(source, folder / source.name)
            _trim(cache, _most_bytes(), int(time.time() / 60))
    return folder / source.name


def _most_bytes() -> float:
    try:
        return float(os.environ.get("RAYTRAIN_CACHE_GB") or 50) * 1e9
    except ValueError:
        raise UserError(f"RAYTRAIN_CACHE_GB: {os.environ['RAYTRAIN_CACHE_GB']!r} is not a number") from None


@lru_cache(1)  # Once a minute, since a corpus may have thousands of shards.
def _trim(cache: Path, most_bytes: float, minute: int) -> None:
    with suppress(FileNotFoundError):  # Another process is trimming it.
        for used, folder in sorted(((folder.stat().st_mtime, folder) for folder in cache.iterdir()), reverse=True):
            most_bytes -= sum(file.stat().st_size for file in files_below(folder))
            if most_bytes < 0 and time.time() - used > _SECONDS_IN_USE:
                remove(folder)
