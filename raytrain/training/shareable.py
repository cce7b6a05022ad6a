"""A job without the user's paths, for the files of an export, which are meant to be shared."""

import re
from pathlib import PureWindowsPath
from typing import Any

from raytrain.job import keys_with
from raytrain.keys import Trait, is_within
from raytrain.tasks.contract import Task

_HANDED_ON = ("task_options", "scaling.deepspeed")
"""Their entries may hold anything, so there a path is told by its look."""
_PATH = re.compile(r"(~|\.{0,2})/\S|\w+://|[A-Za-z]:\\")
_URI_OPTIONS = re.compile(r"\?\w+=.*")


def without_paths(sections: dict[str, Any], task: Task) -> dict[str, Any]:
    """Some sections of the task's job, with each path cut down to its last name."""
    files = [*keys_with(Trait.FILE), *["model.name"] * bool(task.model_folder)]
    data = keys_with(Trait.DATA)

    def cut(value: object, key: str) -> object:
        if isinstance(value, dict):
            return {name: cut(member, f"{key}.{name}") for name, member in value.items()}
        if isinstance(value, list):
            return [cut(member, key) for member in value]
        if isinstance(value, str) and (
            key in files or is_within(key, data) or (is_within(key, _HANDED_ON) and _PATH.match(value))
        ):
            return PureWindowsPath(_URI_OPTIONS.sub("", value)).name or "."  # It knows both kinds of slash.
        return value

    return {name: cut(section, name) for name, section in sections.items()}
