"""`raytrain clean`: find what no run in a storage needs, and remove it if asked."""

import re
import time
from collections.abc import Iterable, Iterator, Sequence

from raytrain.commands.runs import runs_in
from raytrain.data.store import MANIFEST
from raytrain.errors import DamagedFile
from raytrain.results import Leftover
from raytrain.storage.checkpoints import Checkpoints
from raytrain.storage.control import read_status
from raytrain.storage.files import is_draft, read_json, remove, writing_to
from raytrain.storage.lease import is_held
from raytrain.storage.ownership import foreign_names, has_status
from raytrain.storage.paths import AnyPath, files_below, folders_in, locate, stamp
from raytrain.storage.run_folder import RunFolder

_SECONDS_UNTOUCHED = 600
"""`check` holds no run's folder, and may still be at work on what is newer."""
_DIGEST = re.compile(r"[0-9a-f]{16}|\w+-[0-9a-f]{16}\.jsonl")


def clean(storage: str, *, checkpoints: bool, removes: bool) -> list[Leftover]:
    runs, found = runs_in(storage), []
    live = [run for run in runs if is_held(run.path)]
    for run in (run for run in runs if run not in live and _is_own(run)):
        if own := [(path, what, _size(path)) for path, what in _in_run(run, checkpoints)]:
            found += own
            if removes:
                with run.locked() as held:  # So that it cannot be resumed meanwhile.
                    for path, _, _ in own:
                        inside: object = path.relative_to(run.path)  # type: ignore[arg-type]
                        remove(held.path / str(inside))
    for path, what in _shared(place := locate(storage).absolute(), runs, live):
        if all(time.time() - stamp(file).changed[0] / 1e9 > _SECONDS_UNTOUCHED for file in _files(path)):
            found.append((path, what, _size(path)))
            if removes:
                with writing_to(place):
                    for marker in (file for file in _files(path) if file.name in (MANIFEST, ".whole")):
                        remove(marker)  # First, since remote storage deletes file by file.
                    remove(path)
    return [Leftover(path=str(path), what=what, bytes=size) for path, what, size in found]


def _is_own(run: RunFolder) -> bool:
    try:
        return not foreign_names(run)
    except DamagedFile:
        return False


def _in_run(run: RunFolder, checkpoints: bool) -> Iterator[tuple[AnyPath, str]]:
    drafts = set()
    for file in files_below(run.path):
        parts = file.relative_to(run.path).parts
        if depth := next((depth for depth, part in enumerate(parts, 1) if is_draft(part)), 0):
            drafts.add("/".join(parts[:depth]))
    yield from ((run.path / name, "partial files that a killed run left") for name in sorted(drafts))
    if files_below(run.scratch):
        yield run.scratch, "Ray's files of a killed run"
    if checkpoints and run.is_finished:
        yield from [(run.annotations, "a finished run's annotated rows")] if files_below(run.annotations) else ()
        for owner in (run, *(RunFolder(trial) for trial in folders_in(run.trials) if trial.name.isdigit())):
            yield from ((each, "a finished run's checkpoints") for each in Checkpoints(owner).stored() if _files(each))


def _shared(storage: AnyPath, runs: Sequence[RunFolder], live: Sequence[RunFolder]) -> Iterator[tuple[AnyPath, str]]:
    unfinished = [run for run in runs if run in live or not run.is_finished]
    if all(read_status(run).corpora is not None for run in live):  # Or one has yet to say which it reads.
        unused = _unused_corpora(_by_digest(folders_in(storage / ".prepared")), unfinished)
        yield from ((corpus, "prepared data that no unfinished run uses") for corpus in unused)
    if not live:
        models = _by_digest(folders_in(storage / ".models"))
        yield from ((model, "a copy of a local model, made for a cluster") for model in models)
        jobs = b"".join(run.job.read_bytes() for run in runs if run.job.exists())
        unnamed = (rows for rows in _by_digest(files_below(storage / ".given")) if rows.name.encode() not in jobs)
        yield from ((rows, "rows given from Python, for no run that is left") for rows in unnamed)


def _by_digest(paths: Iterable[AnyPath]) -> list[AnyPath]:
    """Keeps the paths that raytrain named. A user may have a folder `.models` too."""
    return [path for path in paths if _DIGEST.fullmatch(path.name)]


def _unused_corpora(corpora: list[AnyPath], unfinished: Sequence[RunFolder]) -> list[AnyPath]:
    """A corpus is also kept if it has a run's rows, since a run's status does not always name it."""
    named = {name for run in unfinished if has_status(run) for name in read_status(run).corpora or ()}
    try:
        digests = {digest for run in unfinished if run.identity.exists() for digest in run.digests().values()}
    except DamagedFile:  # Any of them may be the one that it needs.
        return []
    return [corpus for corpus in corpora if corpus.name not in named and _training_digest(corpus) not in digests]


def _training_digest(corpus: AnyPath) -> object:
    try:
        return read_json(corpus / MANIFEST)["splits"]["train"]["digest"]
    except (FileNotFoundError, DamagedFile):  # No run can read it.
        return None


def _files(path: AnyPath) -> list[AnyPath]:
    return files_below(path) if path.is_dir() else [path]


def _size(path: AnyPath) -> int:
    return sum(stamp(file).size for file in _files(path))
