"""Writes the table of keys in `job.md` from the typed job. Run it through `make docs`."""

import json
from collections.abc import Iterator
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from raytrain import Job
from raytrain.job.keys import dotted_fields

PAGE = Path(__file__).with_name("job.md")
HEADING = "## Keys\n"


def _choices(annotation: Any) -> Iterator[Any]:
    if get_origin(annotation) is Literal:
        yield from get_args(annotation)
    elif get_origin(annotation) in (Union, UnionType):
        for member in get_args(annotation):
            yield from _choices(member)


def _takes_numbers(annotation: Any) -> bool:
    return annotation in (int, float) or any(map(_takes_numbers, get_args(annotation)))


def render() -> str:
    lines = ["| Key | Default | Meaning |", "|---|---|---|"]
    for key, field in dotted_fields(Job):
        if field.description:
            default = "required" if field.is_required() else f"`{json.dumps(field.default)}`".replace('"', "")
            meaning, choices = " ".join(field.description.split()), list(_choices(field.annotation))
            if len(choices) > 1 and not all(f"`{choice}`" in meaning for choice in choices):
                opening = "A number, or one" if _takes_numbers(field.annotation) else "One"
                meaning += f" {opening} of {', '.join(f'`{choice}`' for choice in choices)}."
            lines.append(f"| `{key}` | {default} | {meaning} |")
    introduction = PAGE.read_text(encoding="utf-8").partition(HEADING)[0]
    return introduction + HEADING + "\n" + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
