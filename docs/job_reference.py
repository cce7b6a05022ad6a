"""Writes the table of keys in `job.md` from the typed job. Run it through `make docs`."""

import json
from pathlib import Path

from raytrain import Job
from raytrain._keys import dotted_fields

PAGE = Path(__file__).with_name("job.md")
HEADING = "## Keys\n"


def render() -> str:
    lines = ["| Key | Default | Meaning |", "|---|---|---|"]
    for key, field in dotted_fields(Job):
        if field.description:
            default = "required" if field.is_required() else f"`{json.dumps(field.default)}`".replace('"', "")
            lines.append(f"| `{key}` | {default} | {' '.join(field.description.split())} |")
    introduction = PAGE.read_text(encoding="utf-8").partition(HEADING)[0]
    return introduction + HEADING + "\n" + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
