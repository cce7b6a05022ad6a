"""Appending to what lies in remote storage, which cannot append."""

import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from raytrain.storage.files import copy
from raytrain.storage.paths import AnyPath

_UPLOAD_SECONDS = 15


@contextmanager
def mirrored(remote: AnyPath) -> Iterator[Path]:
    """For a file or folder in remote storage, a local one that goes on from it and is copied back now and then."""
    if isinstance(remote, Path):
        yield remote
        return
    with tempfile.TemporaryDirectory(prefix="raytrain-") as folder:
        local, done = Path(folder, remote.name), threading.Event()
        if remote.exists():
            copy(remote, local)

        def upload() -> None:
            finished = False
            while not finished:
                finished = done.wait(_UPLOAD_SECONDS)
                try:
                    if local.exists():
                        copy(local, remote)
                except OSError as error:
                    print(f"Warning: {remote} could not be updated: {error}", file=sys.stderr)

        uploading = threading.Thread(target=upload, name="log", daemon=True)
        uploading.start()
        try:
            yield local
        finally:
            done.set()
            uploading.join()
