"""Where a prepared corpus lies in the cache, and when one that is there may be used."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple, Self

import orjson
from filelock import FileLock
from pydantic import BaseModel

from raytrain.data.formats.parallel import with_targets
from raytrain.data.store import MANIFEST, Corpus, Split
from raytrain.errors import UserError
from raytrain.job import Data, Job, has_trait
from raytrain.keys import Trait
from raytrain.storage.files import remove, write_text, writing_to
from raytrain.storage.paths import AnyPath, files_below, stamp
from raytrain.storage.run_folder import FORMAT, RunFolder, read_record, write_record

_READER = 3
"""Raise it whenever the same files and keys would give other rows or findings."""
_CONFIRMED = f"confirmed-{_READER}"
_FIRST_KEYS = ("weights", "limit", "on_error", "max_rejected", "fields", "parallel")
"""The keys of reading that the first release had, in the order in which it named a corpus by them."""

Files = Mapping[str, Sequence[tuple[int, AnyPath]]]


class _Manifest(BaseModel):
    splits: dict[str, Split]


class _Identity(BaseModel):
    data: dict[str, str]


class CacheEntry(NamedTuple):
    folder: AnyPath
    earlier_folder: AnyPath | None
    """Where the first release put the corpus, if it could have run the job."""

    @classmethod
    def of(cls, job: Job, signature: object, files: Files, cache: AnyPath, range_bytes: int) -> Self:
        stamps = {
            split: [
                (entry, ascii(read), ascii(read.absolute()), *stamp(read))
                for entry, file in own
                for read in with_targets([file], job.data)
            ]
            for split, own in files.items()
        }
        settings = {
            key: value for key, value in job.data.model_dump().items() if has_trait(f"data.{key}", Trait.READING)
        }
        first = {key: settings.pop(key) for key in _FIRST_KEYS}
        later = {key: value for key, value in settings.items() if value != Data.model_fields[key].default}
        if "test" in job.data.shares:
            later["test"] = job.data.test
        name = [FORMAT, range_bytes, stamps, first, job.data.shares.get("validation", 0.0), signature]
        return cls(cache / digest_of([*name, later, _READER]), None if later else cache / digest_of(name))

    def current(self) -> Corpus | None:
        return _stored(self.folder)

    def earlier(self) -> Corpus | None:
        return _stored(self.earlier_folder) if self.earlier_folder else None

    def get(self, prepare: Callable[[AnyPath], dict[str, Split]]) -> Corpus:
        """An earlier release's corpus serves only once the files, read anew, have given the same rows and findings."""
        folder = self.folder
        # Remote storage has no lock, but two that prepare one corpus at once write the same bytes.
        with (
            writing_to(folder.parent),
            FileLock(folder.with_suffix(".lock")) if isinstance(folder, Path) else nullcontext(),
        ):
            if corpus := self.current():
                return corpus
            if (earlier := self.earlier()) and (earlier.folder / _CONFIRMED).exists():
                return earlier
            try:
                manifest = _Manifest(splits=prepare(folder)).model_dump(mode="json")
            except UserError:
                remove(folder)
                raise
            corpus = Corpus(folder, _Manifest.model_validate_json(orjson.dumps(manifest)).splits)
            if earlier and isinstance(folder, Path) and _content(earlier) == _content(corpus):
                write_text(earlier.folder / _CONFIRMED, "")
                remove(folder)
                return earlier
            write_record(folder / MANIFEST, manifest)
            return corpus


def _stored(folder: AnyPath) -> Corpus | None:
    return Corpus(folder, read_record(folder / MANIFEST, _Manifest).splits) if (folder / MANIFEST).exists() else None


def _content(corpus: Corpus) -> object:
    return {name: (split.digest, split.findings.model_dump()) for name, split in corpus.splits.items()}


def digest_of(value: object) -> str:
    return hashlib.sha256(orjson.dumps(value)).hexdigest()[:16]


def digests_of_run(job: Job) -> dict[str, str]:
    """Of the splits that the job's run has trained on. Empty if it has nothing to resume."""
    folder = RunFolder.of(job)
    if folder.identity.exists() and (
        folder.result.exists() or folder.sweep.exists() or files_below(folder.checkpoints)
    ):
        return read_record(folder.identity, _Identity).data
    return {}
