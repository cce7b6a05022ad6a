"""`train.log`, which takes all output but raytrain's own few lines."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

from raytrain._storage import AnyPath
from raytrain.reporting._mirror import mirrored
from raytrain.reporting._terminal import Terminal, plain_console


@contextmanager
def output_sent_to(log_path: AnyPath) -> Iterator[Terminal]:
    """Redirects the file descriptors too, since Ray's C++ core and child processes write to those."""
    with ExitStack() as stack:
        local = stack.enter_context(mirrored(log_path))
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


@contextmanager
def quiet() -> Iterator[Terminal]:
    """For a command without a folder. What the libraries print is dropped."""
    with output_sent_to(Path(os.devnull)) as terminal:
        yield terminal


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
