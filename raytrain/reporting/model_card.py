"""The model card: `README.md` in the export."""

import html
import re
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

from raytrain.job import yaml_file
from raytrain.job.core import FROM_SCRATCH, unread_sections
from raytrain.models.pretrained import HUB_ID
from raytrain.reporting.terminal import printable
from raytrain.results import RunResult, headlines, is_averaged, scored_splits
from raytrain.storage.exports import CARD, updating
from raytrain.storage.files import read_json_lines, write_text
from raytrain.training.run import Run
from raytrain.training.shareable import without_paths

_LIBRARIES = ("raytrain", "torch", "transformers", "ray")
_MARKUP = re.compile(r"[\\`*~|#$\[\]]|\b_+|_+\b")


def write_model_card(run: Run, result: RunResult) -> None:
    with updating(run.folder) as draft:
        write_text(draft / run.folder.model.name / CARD, "\n".join(_lines(run, result)) + "\n")


def _lines(run: Run, result: RunResult) -> Iterator[str]:
    fitted = {"model.threshold": result["fitted_threshold"]} if "fitted_threshold" in result else {}
    run = run.with_values(fitted | result.get("fitted_values", {}))
    job, card, digests = run.job, run.task.card(run.labels), run.digests
    base = without_paths(job.model_dump(include={"model"}), run.task)["model"]["name"]
    is_on_hub = base not in FROM_SCRATCH and HUB_ID.fullmatch(base) and not run.task.model_folder
    header = {"library_name": card.library, "pipeline_tag": card.pipeline} if card else {}
    yield f"---\n{yaml_file.dump(header | ({'base_model': base} if is_on_hub else {}) | {'tags': ['raytrain']})}---\n"
    start = f"a new {base}" if base in FROM_SCRATCH else _as_text(base)
    yield f"# {_as_text(job.name)}\n"
    weights = f"the weights of step {result['model_step']:,}"
    if is_averaged(result):
        weights = (
            f"the mean weights of a sweep's {len(result['average']['trials'])} best trials. The job below is the best's"
        )
    yield f"Trained for `{job.task}` from {start}. These are {weights}.\n"
    if card:
        yield "## Use\n\nIt needs no raytrain. " + card.remark
        folder = 'folder = "."  # The folder that holds this file.'
        yield "\n" + as_code("python", f'{folder}\ntext = "Your text."\n{card.code}print(prediction)\n') + "\n"
    if fitted:
        yield f"The threshold of {job.model.threshold:g} was fitted on the validation rows, and the scores use it.\n"
    if scored := {title: scores for title, scores in scored_splits(result).items() if result["metric"] in scores}:
        names = headlines(next(iter(scored.values())), result["metric"])
        yield f"## Scores\n\n| Split | Rows | {' | '.join(map(_as_text, names))} |\n|{'---|' * (len(names) + 2)}"
        for title, scores in scored.items():
            figures = " | ".join(f"{scores[name]:.4f}" if name in scores else "" for name in names)
            yield f"| {_as_text(title)} | {scores['rows']:,} | {figures} |"
        yield ""
    yield "## Data\n\nA fingerprint changes with the rows' content.\n"
    yield "| Split | Rows | Rejected | Cut short | Fingerprint |\n|---|---|---|---|---|"
    for name, split in result["data"].items():
        counts = f"{split['rows']:,} | {split['rejected']:,} | {split['truncated']:,}"
        yield f"| {_as_text(name)} | {counts} | `{digests[name]}` |"
    versions = ", ".join(_versions(*_LIBRARIES, *([card.library] if card else ())))
    yield f"\n## Training\n\nWith {versions}.\n"
    for line in read_json_lines(run.folder.extensions):
        yield f"Until step {line['step']:,}, the rates followed the schedule of a run of {line['planned']:,} steps.\n"
    unshared = {"storage", "storage_options", "storage_timeout", "task_options", "scaling", "track", "tune"}
    unshared |= unread_sections(job)
    yield as_code("yaml", yaml_file.dump(without_paths(job.model_dump(exclude=unshared), run.task)))


def _as_text(text: str) -> str:
    """Escapes a user's text, so that it is taken for neither Markdown nor HTML."""
    return _MARKUP.sub(r"\\\g<0>", html.escape(printable(text).replace("\n", " "), quote=False))


def as_code(language: str, code: str) -> str:
    fence = "`" * max([3, *(len(backticks) + 1 for backticks in re.findall("`+", code))])
    return f"{fence}{language}\n{code}{fence}"


def _versions(*libraries: str) -> Iterator[str]:
    for library in dict.fromkeys(libraries):
        with suppress(PackageNotFoundError):  # A submitted job ships raytrain's source, and does not install it.
            yield f"{library} {version(library)}"
