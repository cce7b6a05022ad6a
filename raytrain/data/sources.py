"""Finding the files that a job names."""

import glob
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from raytrain.errors import UserError
from raytrain.job import Data, Job
from raytrain.storage.paths import AnyPath, files_below, locate, reason

COMPRESSED = (".gz", ".gzip", ".zst", ".zstd")
_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".conll", ".bio", ".iob", ".iob2")
DATA_ENDINGS = tuple(kind + packing for kind in _FORMATS for packing in ("", *COMPRESSED))


def find_files(source: str, key: str, job: Job) -> list[AnyPath]:
    """The files that one entry of the job's `key` names, in an order that depends on their names alone."""
    endings = (job.data.parallel[0].lower(),) if job.data.parallel else DATA_ENDINGS
    try:
        found = _matches(locate(source, job.storage_options), endings)
    except OSError as error:
        raise UserError(f"{key}: cannot list '{source}': {reason(error)}") from None
    if not found:
        raise UserError(f"{key}: no data file matches '{source}' (looked from {Path.cwd()})")
    return found


def split_files(job: Job) -> dict[str, list[tuple[int, AnyPath]]]:
    """Each split's files, each after the number of the entry that names it."""
    data = job.data
    if isinstance(data.validation, dict):
        validation = {split: data.validation[name] for name, split in named_validation_splits(data).items()}
    else:
        validation = {"validation": data.train if isinstance(data.validation, float) else data.validation or []}
    return {
        split: [(entry, file) for entry, name in enumerate(names) for file in find_files(name, f"data.{split}", job)]
        for split, names in {"train": data.train, **validation, "test": data.test}.items()
        if names
    }


def named_validation_splits(data: Data) -> dict[str, str]:
    """The split of each named validation set. The first, which selects, is the split `validation`."""
    names = data.validation if isinstance(data.validation, dict) else ()
    return {name: f"validation.{name}" if index else "validation" for index, name in enumerate(names)}


def _matches(path: AnyPath, endings: tuple[str, ...]) -> list[AnyPath]:
    if path.is_dir():
        return [file for file in files_below(path) if file.name.lower().endswith(endings) and file.name[0] != "."]
    if path.exists():  # Before globbing, since a real name may hold brackets.
        return [path]
    if isinstance(path, Path):
        found = map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
        return sorted(file for file in found if file.is_file())
    folder = path.parent
    while glob.has_magic(str(folder.key)):
        folder = folder.parent
    pattern = path.relative_to(folder).parts
    return [file for file in files_below(folder) if _fits(file.relative_to(folder).parts, pattern)]


def _fits(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    if not parts or not pattern:
        return not parts and not pattern
    if pattern[0] == "**":
        return _fits(parts, pattern[1:]) or _fits(parts[1:], pattern) or len(pattern) == 1
    return fnmatchcase(parts[0], pattern[0]) and _fits(parts[1:], pattern[1:])
