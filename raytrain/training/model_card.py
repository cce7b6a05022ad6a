"""The model card: `README.md` in the export."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from raytrain import job_file
from raytrain.job import FROM_SCRATCH, Job
from raytrain.results import headlines, scored_splits
from raytrain.tasks.contract import Card

_LIBRARIES = ("raytrain", "torch", "transformers", "ray")
_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


def model_card(job: Job, card: Card | None, result: Mapping[str, Any], digests: Mapping[str, str]) -> str:
    """`card` is what the task says of loading the export."""
    return "\n".join(_lines(job, card, result, digests)) + "\n"


def _lines(job: Job, card: Card | None, result: Mapping[str, Any], digests: Mapping[str, str]) -> Iterator[str]:
    base = job.model.name
    is_on_hub = base not in FROM_SCRATCH and _HUB_ID.fullmatch(base) and not Path(base).exists()
    header = {"library_name": card.library, "pipeline_tag": card.pipeline} if card else {}
    yield f"---\n{job_file.dump(header | ({'base_model': base} if is_on_hub else {}) | {'tags': ['raytrain']})}---\n"
    start = f"a new {base}" if base in FROM_SCRATCH else f"`{base}`"
    yield f"# {job.name}\n"
    yield f"Trained for `{job.task}` from {start}. These are the weights of step {result['model_step']:,}.\n"
    if card:
        yield "## Use\n\nIt needs no raytrain. " + card.remark
        yield f"\n```python\nfolder = {json.dumps(result['model'])}  # This folder, or a local copy of it."
        yield f'text = "Your text."\n{card.code}print(prediction)\n```\n'
    if scored := {title: scores for title, scores in scored_splits(result).items() if result["metric"] in scores}:
        names = headlines(next(iter(scored.values())), result["metric"])
        yield f"## Scores\n\n| Split | Rows | {' | '.join(names)} |\n|{'---|' * (len(names) + 2)}"
        for title, scores in scored.items():
            figures = " | ".join(f"{scores[name]:.4f}" if name in scores else "" for name in names)
            yield f"| {title} | {scores['rows']:,} | {figures} |"
        yield ""
    yield "## Data\n\nA fingerprint changes with the rows' content.\n"
    yield "| Split | Rows | Rejected | Cut short | Fingerprint |\n|---|---|---|---|---|"
    for name, split in result["data"].items():
        yield f"| {name} | {split['rows']:,} | {split['rejected']:,} | {split['truncated']:,} | `{digests[name]}` |"
    versions = ", ".join(_versions(*_LIBRARIES, *([card.library] if card else ())))
    yield f"\n## Training\n\nWith {versions}.\n"
    unshared = {"storage", "storage_options", "track", "tune"}
    others = {"extraction", "classification", "seq2seq"} - {
        job.task,
        job.task.replace("multiple_choice", "classification"),
    }
    yield f"````yaml\n{job_file.dump(job.model_dump(exclude=unshared | (set() if ':' in job.task else others)))}````"


def _versions(*libraries: str) -> Iterator[str]:
    for library in dict.fromkeys(libraries):
        with suppress(PackageNotFoundError):  # A submitted job ships raytrain's source, and does not install it.
            yield f"{library} {version(library)}"
