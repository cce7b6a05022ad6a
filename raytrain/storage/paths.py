"""Paths on any file system that pyarrow opens, with the part of `pathlib.Path` that raytrain uses."""

import errno
import io
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path, PurePosixPath
from typing import IO, Any, Literal, NamedTuple, TypeVar
from urllib.parse import parse_qs, urlencode

from raytrain.errors import UserError
from raytrain.storage import outage
from raytrain.storage.pyarrow_compat import open_remote

# A question mark is also a wildcard, so it opens the options only before `name=`.
_URI = re.compile(r"(?P<root>\w+://[^/?]*)(?P<key>.*?)(?:\?(?P<query>\w+=.*))?", re.DOTALL)
_READ_BYTES = 2**20
_GCS_RETRIES = ("retry_limit_seconds", 2)
"""By default Google's client retries for 15 minutes without a word, whatever `storage_timeout` says."""
_T = TypeVar("_T")
SENT = "_sent_"
"""In a submitted job's working folder, it stands for the root of the user's machine."""


class Stamp(NamedTuple):
    """A file's stamp changes whenever the file does."""

    size: int
    changed: tuple[int, ...]


@dataclass(frozen=True, order=True)
class RemotePath:
    root: str
    """The scheme and the bucket, as in `s3://bucket`."""
    key: PurePosixPath
    query: str
    query_is_own: bool = field(default=False, compare=False, repr=False)
    """Whether the URI came with its options, and not the job."""
    check_lease: Callable[[], None] | None = field(default=None, compare=False, repr=False)
    """It is called before each write to this path, or below it."""
    timeout: float = field(default=0, compare=False, repr=False)
    """How many seconds to wait if the storage does not answer."""

    def __str__(self) -> str:
        return f"{self.root}{self.key}"

    def __truediv__(self, name: str | PurePosixPath) -> "RemotePath":
        return replace(self, key=self.key / name)

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def suffix(self) -> str:
        return self.key.suffix

    @property
    def parent(self) -> "RemotePath":
        return replace(self, key=self.key.parent, check_lease=None)

    def with_suffix(self, suffix: str) -> "RemotePath":
        return replace(self, key=self.key.with_suffix(suffix))

    def absolute(self) -> "RemotePath":
        return self

    def relative_to(self, other: "RemotePath") -> PurePosixPath:
        return self.key.relative_to(other.key)

    @property
    def filesystem(self) -> Any:
        return _connect(self.root, self.query)[0]

    @property
    def inner(self) -> str:
        """The path as `filesystem` takes it."""
        return f"{_connect(self.root, self.query)[1]}{self.key}"

    def exists(self) -> bool:
        return bool(self._info().type.name != "NotFound")

    def is_dir(self) -> bool:
        return bool(self._info().type.name == "Directory")

    def stamp(self) -> Stamp:
        if (info := self._info()).type.name == "NotFound":
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        return Stamp(info.size, (info.mtime_ns,))

    def listed(self, *, recursive: bool) -> list[tuple["RemotePath", bool]]:
        """What lies in this folder, and whether each is a file."""
        from pyarrow.fs import FileSelector

        # Of GCS, pyarrow lists only the folders that have a marker object. The others show in their files' names.
        selector = FileSelector(self.inner, True, recursive or self.filesystem.type_name == "gcs")
        found: dict[tuple[str, bool], None] = {}
        for info in self.with_retries(lambda: self.filesystem.get_file_info(selector)):
            name = info.path.removeprefix(self.inner).lstrip("/")
            first, _, below = name.partition("/")
            found[(first, False) if below and not recursive else (name, info.is_file)] = None
        return [(self / name, is_file) for name, is_file in found]

    def open(self, mode: Literal["rb"]) -> IO[bytes]:
        return io.BufferedReader(self.with_retries(lambda: open_remote(self.filesystem, self.inner)), _READ_BYTES)

    def read_bytes(self) -> bytes:
        return read_whole(self, lambda file: file.read())

    def with_retries(self, call: Callable[[], _T]) -> _T:
        return outage.with_retries(self.root, self.timeout, call)

    def _info(self) -> Any:
        return self.with_retries(lambda: self.filesystem.get_file_info(self.inner))


AnyPath = Path | RemotePath


def locate(name: str, options: Mapping[str, str] | None = None) -> AnyPath:
    """`options` are pyarrow's for a URI that has none of its own."""
    if not (uri := _URI.fullmatch(name)):
        return Path(name).expanduser()
    if uri["root"] == "file://":
        return Path(uri["key"])
    own = uri["query"]
    return RemotePath(uri["root"], PurePosixPath(uri["key"] or "/"), own or urlencode(options or {}), bool(own))


def uri_of(path: AnyPath) -> str:
    """Names the path for a reader that has no job, and so no `storage_options`."""
    return f"{path}?{path.query}".removesuffix("?") if isinstance(path, RemotePath) else str(path)


def location(path: AnyPath) -> str:
    """What `locate` turns back into the path. Unlike `str`, it keeps a URI's own options."""
    return f"{path}?{path.query}" if isinstance(path, RemotePath) and path.query_is_own else str(path)


@cache
def _connect(root: str, query: str) -> tuple[Any, str]:
    from pyarrow.fs import FileSystem

    if root.startswith(("gs://", "gcs://")) and _GCS_RETRIES[0] not in parse_qs(query):
        query = f"{query}&{urlencode([_GCS_RETRIES])}".removeprefix("&")
    try:
        filesystem, base = FileSystem.from_uri(f"{root}/?{query}".removesuffix("?"))
    except ValueError as error:
        raise UserError(f"{root}: {error}") from None
    return filesystem, base.rstrip("/")


def stamp(file: AnyPath) -> Stamp:
    if isinstance(file, RemotePath):
        return file.stamp()
    status = file.stat()
    return Stamp(status.st_size, (status.st_mtime_ns, status.st_ctime_ns))


def files_below(folder: AnyPath) -> list[Any]:
    """Lists the files in order of their names. A folder that is not there has none."""
    if isinstance(folder, RemotePath):
        return sorted(path for path, is_file in folder.listed(recursive=True) if is_file)
    return sorted(path for path in folder.rglob("*") if path.is_file())


def folders_in(folder: AnyPath) -> Sequence[AnyPath]:
    if isinstance(folder, RemotePath):
        return sorted(path for path, is_file in folder.listed(recursive=False) if not is_file)
    return sorted(path for path in folder.glob("*") if path.is_dir())


def entries_in(folder: AnyPath) -> Sequence[AnyPath]:
    """Lists files and folders. A remote folder with no file is only a leftover marker, and is left out."""
    if isinstance(folder, RemotePath):
        return sorted({folder / file.relative_to(folder).parts[0] for file in files_below(folder) if file != folder})
    return sorted(folder.iterdir()) if folder.is_dir() else []


def read_whole(path: AnyPath, read: Callable[[IO[bytes]], _T]) -> _T:
    """What `read` makes of one version of the file. It starts over after an outage, or if the file is replaced.

    A remote file takes several requests. If it is replaced between them, the read fails, or mixes the two versions.
    """

    def attempt() -> _T:
        with path.open("rb") as file:
            return read(file)

    if isinstance(path, Path):
        return attempt()
    while True:
        version = path.stamp()
        try:
            result = path.with_retries(attempt)
        except OSError:
            if path.stamp() == version:
                raise
        else:
            if path.stamp() == version:
                return result


def without_retries(path: AnyPath) -> AnyPath:
    return replace(path, timeout=0) if isinstance(path, RemotePath) else path


def in_ray_job() -> bool:
    """Whether this process is the driver of a Ray job, whose working folder does not outlast it."""
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def as_typed(text: str) -> str:
    """Names the files that `submit` sent as they are named on the user's machine."""
    return text.replace(f"{SENT}/", "/")


def reason(error: OSError) -> str:
    return error.strerror or str(error)
