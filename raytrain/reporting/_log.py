"""`train.log`, which takes all output but raytrain's own few lines."""

import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

from raytrain._files import copy
from raytrain._storage import AnyPath
from raytrain.reporting._terminal import Terminal, plain_console

_UPLOAD_SECONDS = 15


@contextmanager
def output_sent_to(log_path: AnyPath) -> Iterator[Terminal]:
    """Redirects the file descriptors too, since Ray's C++ core and child processes write to those."""
    with ExitStack() as stack:
        local = log_path if isinstance(log_path, Path) else stack.enter_context(_mirrored(log_path))
        log = stack.enter_context(local.open("a", buffering=1, encoding="utf-8", errors="backslashreplace"))
        screen = sys.stderr
        for descriptor in (1, 2):
            saved = stack.enter_context(os.fdopen(os.dup(descriptor), "w", errors="backslashreplace"))
            if descriptor == 2 and sys.stderr is sys.__stderr__:  # A notebook has a stream of its own.
                screen = saved
            _flush()
            os.dup2(log.fileno(), descriptor)
            stack.callback(os.dup2, saved.fileno(), descriptor)
        stack.callback(_flush)
        if screen is sys.stderr:
            stack.enter_context(redirect_stdout(log))
            stack.enter_context(redirect_stderr(log))
        yield Terminal(plain_console(screen), log)


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()


@contextmanager
def _mirrored(remote: AnyPath) -> Iterator[Path]:
    """A local file that goes on from `remote`, and is copied back now and then."""
    with tempfile.TemporaryDirectory(prefix="raytrain-") as folder:
        local, done = Path(folder, remote.name), threading.Event()
        if remote.exists():
            copy(remote, local)

        def upload() -> None:
            finished = False
            while not finished:
                finished = done.wait(_UPLOAD_SECONDS)
                try:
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
