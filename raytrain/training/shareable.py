"""A job without the user's paths and credentials, for the files of an export, which are meant to be shared."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from raytrain.job import Job
from raytrain.job.core import dump_keys_with, keys_with
from raytrain.job.credentials import without_credentials
from raytrain.job.keys import Trait, is_within
from raytrain.storage.exports import WITHHELD_PATHS
from raytrain.storage.paths import AnyPath, locate
from raytrain.storage.run_folder import MODEL_FILES, read_record, write_record
from raytrain.tasks.contract import Task

_URI_OPTIONS = re.compile(r"\?\w+=.*")
_LIKE_A_FILE = re.compile(r"/\w|\w\.\w")


class Withheld(NamedTuple):
    """A local path that a user's own task may load files by."""

    place: list[str | int]
    """The keys and indices that lead to it in the job."""
    shown: str
    path: str


def without_paths(sections: dict[str, Any], task: Task) -> dict[str, Any]:
    """Some sections of the task's job, with each path cut down to its last name."""
    files = [*keys_with(Trait.FILE), *keys_with(Trait.DATA), *["model.name"] * bool(task.model_folder)]
    files += ["mining.model"] if (miner := task.job.mining.model) and locate(miner).is_dir() else []
    for holder, name, place in list(_texts(sections)):
        if is_within(".".join(map(str, place)), files):
            holder[name] = _last_name(holder[name])
    return sections


def exported_job(task: Task, job: Job) -> tuple[dict[str, Any], list[Withheld]]:
    """What using the model needs of `job`. Only a user's own task reads `task_options`, or files by the job's paths."""
    sections: dict[str, Any] = dump_keys_with(Trait.EXPORTED, job)
    options = sections.pop("task_options")
    if not job.has_own_task:
        return without_paths(sections, task), []
    sections["task_options"], withheld = without_credentials(options, "task_options"), []
    for holder, name, place in list(_texts(sections)):
        text, key = holder[name], ".".join(map(str, place))
        may_be_path = key in MODEL_FILES or (is_within(key, ["task_options"]) and _LIKE_A_FILE.search(text))
        if may_be_path and os.path.exists(path := os.path.expanduser(text)):  # noqa: PTH110, PTH111 - it may be any text
            holder[name] = _last_name(text) if text.startswith(("/", "~")) or key == "model.name" else text
            withheld.append(Withheld(place, holder[name], str(Path(path).absolute())))
    return sections, withheld


def write_withheld(folder: Path, withheld: list[Withheld]) -> None:
    if withheld:
        write_record(folder / WITHHELD_PATHS, {"paths": [list(each) for each in withheld]})


def restore_paths(sections: dict[str, Any], export: AnyPath) -> set[str]:
    """Puts back the paths that are stored beside the export and lead somewhere from here. Returns their keys."""
    file = next((each for each in (export / WITHHELD_PATHS, export.parent / WITHHELD_PATHS) if each.exists()), None)
    withheld = [Withheld(*each) for each in read_record(file, dict[str, Any])["paths"]] if file else []
    restored = set()
    for holder, name, place in list(_texts(sections)):
        for each in withheld:
            if (each.place, each.shown) == (place, holder[name]) and Path(each.path).exists():
                holder[name] = each.path
                restored.add(".".join(map(str, place)))
    return restored


def _texts(holder: Any, above: tuple[str | int, ...] = ()) -> Iterator[tuple[Any, str | int, list[str | int]]]:
    """For each text in nested dicts and lists: what holds it, its key or index there, and all that lead to it."""
    for name, member in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if isinstance(member, str):
            yield holder, name, [*above, name]
        elif isinstance(member, dict | list):
            yield from _texts(member, (*above, name))


def _last_name(path: str) -> str:
    return PureWindowsPath(_URI_OPTIONS.sub("", path)).name or "."  # It knows both kinds of slash.
