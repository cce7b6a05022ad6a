"""Finding the files that a job names."""

import glob
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import unquote

from raytrain.data.formats.parallel import with_targets
from raytrain.errors import UserError
from raytrain.job import Data, Job
from raytrain.storage.paths import AnyPath, files_below, locate, reason

COMPRESSED = (".gz", ".gzip", ".zst", ".zstd")
_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".conll", ".bio", ".iob", ".iob2")
DATA_ENDINGS = (*(kind + packing for kind in _FORMATS for packing in ("", *COMPRESSED)), ".xlsx")
HUB = "hf://"
CORPUS = "corpus"
"""The passages of `data.corpus` are prepared as a split of this name."""
_HUB_URI = re.compile(r"hf://datasets/(?P<name>[^/@]+/[^/@]+)(@(?P<revision>refs/convert/\w+|[^/]+))?(/(?P<path>.*))?")
_SPLIT_NAMES = {"train": ("train",), "test": ("test",), "validation": ("val", "valid", "validation", "dev", "eval")}


def find_files(source: str, key: str, job: Job) -> list[AnyPath]:
    """Returns the files that one entry of the job's `key` names, in an order that depends on their names alone."""
    endings = (job.data.parallel[0].lower(),) if job.data.parallel else DATA_ENDINGS
    try:
        found = _matches(
            _downloaded(source, key) if source.startswith(HUB) else locate(source, job.storage_options), endings
        )
    except OSError as error:
        raise UserError(f"{key}: cannot list '{source}': {reason(error)}") from None
    if not found:
        raise UserError(f"{key}: no data file matches '{source}' (looked from {Path.cwd()})")
    if source.startswith(HUB) and key.startswith("data.") and len(splits := {*map(split_named_by, found)} - {None}) > 1:
        raise UserError(f"{key}: '{source}' holds {len(splits)} splits; name one's files, as raytrain init does")
    return found


def split_named_by(file: AnyPath) -> str | None:
    """Returns the split that a word in the file's name, or its folder's name, stands for."""
    words = [*re.findall("[a-z]+", file.name.lower()), file.parent.name.lower()]
    return next((split for word in words for split, names in _SPLIT_NAMES.items() if word in names), None)


def name_of(file: AnyPath, source: str) -> str:
    """Returns the name that a job would give one of the files that `source` stands for."""
    if not (uri := _HUB_URI.fullmatch(source)):
        return str(file)
    inside = str(file).partition("/snapshots/")[2].partition("/")[2]
    return f"{source[: uri.start('path')] if uri['path'] else source.rstrip('/') + '/'}{inside}"


def _downloaded(source: str, key: str) -> Path:
    """Downloads a hub data set's file, folder or glob, and returns its place in the hub's own cache."""
    from huggingface_hub import snapshot_download  # It takes a while to import.

    if not (uri := _HUB_URI.fullmatch(source)):
        raise UserError(f"{key}: a data set on the hub is written hf://datasets/OWNER/NAME/PATH, not '{source}'")
    path, revision = (uri["path"] or "").rstrip("/"), uri["revision"] and unquote(uri["revision"])
    wanted = [path, path.replace("**/", ""), f"{path}/*"] if path else [f"*{ending}" for ending in DATA_ENDINGS]
    try:
        folder = snapshot_download(uri["name"], repo_type="dataset", revision=revision, allow_patterns=wanted)
    except (OSError, ValueError) as error:
        raise UserError(f"{key}: cannot fetch '{source}': {str(error).strip().splitlines()[0]}") from None
    return Path(folder, path)


def split_files(job: Job) -> dict[str, list[tuple[int, AnyPath]]]:
    """Returns each split's files, each after the number of the entry that names it."""
    return {
        split: [(entry, file) for entry, name in enumerate(names) for file in find_files(name, f"data.{split}", job)]
        for split, names in split_sources(job.data).items()
    }


def split_sources(data: Data) -> dict[str, list[str]]:
    if isinstance(data.validation, dict):
        validation = {split: data.validation[name] for name, split in named_validation_splits(data).items()}
    else:
        validation = {
            "validation": data.train if data.fold or isinstance(data.validation, float) else data.validation or []
        }
    test = data.train if isinstance(data.test, float) else data.test
    sources = {"train": data.train, **validation, "test": test, CORPUS: data.corpus}
    return {split: names for split, names in sources.items() if names}


def files_passed_over(sources: Sequence[str], read: Iterable[AnyPath], job: Job) -> list[AnyPath]:
    """Returns the files in the folders among `sources` that are not read. A hidden folder stands for its files."""
    known, found = {str(file.absolute()) for file in with_targets(list(read), job.data)}, dict[AnyPath, None]()
    for folder in (locate(source, job.storage_options) for source in sources if not source.startswith(HUB)):
        for file in files_below(folder) if folder.is_dir() else ():
            if str(file.absolute()) not in known:
                parts = file.relative_to(folder).parts
                depth = next((depth for depth, part in enumerate(parts, 1) if _is_hidden(part)), len(parts))
                found[folder / "/".join(parts[:depth])] = None
    return list(found)


def named_validation_splits(data: Data) -> dict[str, str]:
    """Returns the split of each named validation set. The first, which selects, is the split `validation`."""
    names = data.validation if isinstance(data.validation, dict) else ()
    return {name: f"validation.{name}" if index else "validation" for index, name in enumerate(names)}


def _matches(path: AnyPath, endings: tuple[str, ...]) -> list[AnyPath]:
    if path.is_dir():
        named = (file for file in files_below(path) if file.name.lower().endswith(endings))
        return [file for file in named if not any(map(_is_hidden, file.relative_to(path).parts))]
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


def _is_hidden(name: str) -> bool:
    """Tells whether a name is like `.ipynb_checkpoints`, a Mac's addition to a zip file, or a spreadsheet's lock."""
    return name.startswith((".", "~$")) or name == "__MACOSX"


def _fits(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    if not parts or not pattern:
        return not parts and not pattern
    if _is_hidden(parts[0]) and pattern[0].startswith(("*", "?")):  # As in a shell.
        return pattern[0] == "**" and _fits(parts, pattern[1:])
    if pattern[0] == "**":
        return _fits(parts, pattern[1:]) or _fits(parts[1:], pattern) or len(pattern) == 1
    return fnmatchcase(parts[0], pattern[0]) and _fits(parts[1:], pattern[1:])
