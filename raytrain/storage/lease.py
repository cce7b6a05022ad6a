"""Keeping a second live run out of a run's folder."""

import _thread
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from raytrain.errors import UserError
from raytrain.storage.files import remove, write_text
from raytrain.storage.paths import AnyPath, RemotePath

RENEW_SECONDS = 5.0
_MISSED_RENEWALS = 6


def locked(folder: AnyPath) -> AbstractContextManager[None]:
    return _file_lock(folder) if isinstance(folder, Path) else _lease(folder)


def _in_use(folder: AnyPath) -> UserError:
    return UserError(f"{folder} is in use by a live run; choose another name")


@contextmanager
def _file_lock(folder: Path) -> Iterator[None]:
    """It dies with its process, so a killed run's name is free at once."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise _in_use(folder) from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def _lease(folder: RemotePath) -> Iterator[None]:
    """A file that its holder keeps changing. A newcomer watches it, so no two clocks need agree."""
    lease, owner = folder / ".lease", uuid.uuid4().hex

    def holder() -> str:
        try:
            return lease.read_bytes().decode()
        except FileNotFoundError:
            return ""

    found, deadline = holder(), time.monotonic() + RENEW_SECONDS * _MISSED_RENEWALS
    while found and time.monotonic() < deadline:
        time.sleep(RENEW_SECONDS / 5)
        if holder() != found:
            raise _in_use(folder)
    write_text(lease, owner)
    time.sleep(RENEW_SECONDS / 5)  # Of two that arrive together, the later writer stays.
    if holder() != owner:
        raise _in_use(folder)

    done, lost = threading.Event(), threading.Event()

    def renew() -> None:
        while not done.wait(RENEW_SECONDS):
            with suppress(OSError):  # The next renewal tries again, and notices if the name was taken meanwhile.
                if not holder().startswith(owner):
                    lost.set()
                    return _thread.interrupt_main()
                write_text(lease, f"{owner} {time.time()}")

    renewing = threading.Thread(target=renew, name="lease", daemon=True)
    renewing.start()
    try:
        yield
    finally:
        done.set()
        renewing.join()
        if lost.is_set():
            raise UserError(f"{folder} was taken over by another run, while this one could not reach the storage")
        remove(lease)
