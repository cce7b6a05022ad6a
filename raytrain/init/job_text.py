"""A commented job that fits some data, from its files' names and its first rows."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from raytrain.data.formats.parquet import class_names
from raytrain.data.records import Record, as_list, value_at
from raytrain.data.sources import CORPUS, HUB, files_passed_over, find_files, name_of, split_named_by
from raytrain.errors import UserError
from raytrain.init.fields import guess_answer, has_spans, task_for
from raytrain.init.labels import guess_decimal, guess_labels
from raytrain.init.sample import Guess, Guesses, Sample, sample_of
from raytrain.job import Data, Job
from raytrain.job.keys import Values, assign
from raytrain.storage.paths import AnyPath
from raytrain.tasks.registry import OWN_TASK, TASKS
from raytrain.tasks.retrieval.names import LABELS, first_called
from raytrain.tasks.spec import TaskSpec

_FILES_COMPARED = 8
_FILES_NAMED = 50
_CORPORA = ("corpus", "passages", "documents", "collection")
_PURPOSES = {
    "validation": "picks the best checkpoint: files, or a share of train",
    "test": "scored once, with the final model: files, or a share of train",
    CORPUS: "the passages that a query's own are to be found among",
    "on_error": "fail stops at a bad row; skip lists bad rows and goes on",
}


def guess_job(source: str, given: Values) -> str:
    """Returns a job for the data as YAML. `given` has the keys that the user has settled."""
    if other := next((key for key in given if key != "task" and not key.startswith("data.")), None):
        raise UserError(f"{other}: init takes only task and the keys of data; write the others into the job")
    assumed = {"task": task_for("vector").name} if "data.corpus" in given else {}
    checked = Job.build({"data": {"train": source}, "model": {"name": OWN_TASK.model}, **assumed}, given)
    text = as_list(checked.data.fields.text)[0]
    for_any = {"task": task_for("spans").name, "data.preset": None, "data.corpus": None}
    job = checked.replace(for_any | {"data.fields.text": text})
    splits = _sort_files(find_files(source, "DATA", job))
    corpus = splits.pop(CORPUS, [])
    samples = {split: sample_of(own[0], job) for split, own in splits.items()}
    if not (rows := samples["train"].rows):
        raise UserError(f"{splits['train'][0]}: no row can be read; raytrain check data.train=... says why")
    spec, keys = _guess_keys(splits["train"][0], samples, job, given)
    sample = json.dumps(rows[:50], ensure_ascii=False)
    is_latin = sum(letter > "\u024f" for letter in sample) < len(sample) / 20
    model = spec.model if is_latin or spec.answers_in_text else spec.multilingual_model
    task = str(given.get("task", spec.name))
    if corpus and spec.reader.has_queries and not checked.data.corpus and _has_positives(rows):
        splits[CORPUS] = corpus
    names = {split: [name_of(file, source) for file in own] for split, own in splits.items()}
    files = {split: _yaml(own if own[1:] else own[0]) for split, own in names.items()}
    data = {
        "train": f"{files['train']}",
        "validation": f"{files.get('validation', 0.1)} # {_PURPOSES['validation']}",
        "test": f"{files.get('test', 'null')} # {_PURPOSES['test']}",
        **({CORPUS: f"{files[CORPUS]} # {_PURPOSES[CORPUS]}"} if CORPUS in files else {}),
        "on_error": f"fail # {_PURPOSES['on_error']}",
    } | {key[5:]: f"{_yaml(value)} # {why}" for key, (value, why) in keys.items() if key.startswith("data.")}
    of_task = [(*key.split("."), guess) for key, guess in keys.items() if not key.startswith("data.")]
    lines = [
        f"# Guessed from the first {len(rows)} rows. `raytrain check` tries it on all of them.",
        *(() if "data.token_columns" in keys else _other_kinds(splits["train"], spec, job)),
        *_left_out(files_passed_over([source], chain.from_iterable(splits.values()), job)),
        f"name: {_yaml(_name_for(splits['train'][0], source, task))} # the run's folder; the same name resumes it",
        f"task: {task} # one of {', '.join(TASKS)}",
        "model:",
        f"  name: {model} # a hub id or a folder",
        "  # max_length, the most tokens in a row, is taken from the data, unless you give it.",
        "data:",
        *(f"  {key}: {value}" for key, value in data.items()),
        *(f"{section}:\n  {key}: {_yaml(value)} # {why}" for section, key, (value, why) in of_task),
        "train:",
        "  # epochs is 3, or more for a small data set, unless you give it.",
        "  batch_size: 32 # rows in a step, in total over all workers",
        "  # encoder_lr and head_lr are chosen for the model and the number of steps, unless you give them.",
    ]
    return "\n".join(lines) + "\n"


def _guess_keys(file: AnyPath, samples: Mapping[str, Sample], job: Job, given: Values) -> tuple[TaskSpec, Guesses]:
    """Returns the task's record, and the keys that are not at their defaults."""
    named, train = TASKS.get(str(given["task"]), OWN_TASK) if "task" in given else None, samples["train"]
    answer, keys = guess_answer(train.rows, job, named.answer or "class" if named else None)
    sections: dict[str, Any] = {"data": {"train": "-"}}
    guessed = {key: guess.value for key, guess in keys.items()}
    for key, value in (guessed | dict(given)).items():
        assign(sections, key, value)
    data = Data.model_validate(sections["data"])
    label = data.fields.label
    if answer in ("class", "number", "choice") and named is not OWN_TASK and "data.one_hot" not in keys:
        has_label = [[row for row in each.rows if label.partition(".")[0] in row] for each in samples.values()]
        keys |= guess_labels(answer, [[value_at(row, label) for row in rows] for rows in has_label])
    if answer == "number" and not named and train.format == "parquet" and class_names(file, label):
        answer = "class"
    if answer == "number":
        labels = [value_at(row, label) for row in train.rows]
        keys |= guess_decimal(labels, is_table=train.format == "table")
    if train.format == "parquet":
        why = "as the Parquet file notes them"
        if answer == "class" and named is not OWN_TASK and (names := class_names(file, label)):
            keys["data.label_names"] = Guess(names, why)
        elif answer == "spans" and (names := class_names(file, "ner_tags") or class_names(file, "tags")):
            keys["extraction.tags"] = Guess(names, why)
    values = data.model_dump(exclude_defaults=True)
    own = {key.split(".")[1] for key in given if key != "task"}
    settled = {
        f"data.{name}": Guess(values[name], _PURPOSES.get(name, "from the command line"))
        for name in sorted(own & values.keys())
    }
    return named or task_for(answer), train.keys | keys | settled


def _has_positives(rows: Sequence[Record]) -> bool:
    return not any(first_called(row, LABELS) for row in rows)


def _name_for(file: AnyPath, source: str, task: str) -> str:
    """Names the run after the data, so that two corpora do not share a run's folder."""
    stem = file.name.partition(".")[0]
    name = file.absolute().parent.name if "train" in stem.lower() else stem
    name = source.split("/")[4].partition("@")[0] if source.startswith(HUB) else name
    return re.sub(r"[^\w-]+", "-", name).strip("-") or task


def _other_kinds(files: Sequence[AnyPath], spec: TaskSpec, job: Job) -> Iterator[str]:
    for file in files[1:_FILES_COMPARED]:
        if (rows := sample_of(file, job).rows) and has_spans(rows) != (spec.answer == "spans"):
            yield f"# Warning: {_yaml(str(file))} seems to hold the rows of another task."


def _left_out(files: Sequence[AnyPath]) -> Iterator[str]:
    """Yields a comment on each file. The job names its files one by one, so `check` cannot tell of these."""
    yield from (f"# Not read: {_yaml(str(file))}" for file in files[:_FILES_NAMED])
    if len(files) > _FILES_NAMED:
        yield f"# Nor are {len(files) - _FILES_NAMED:,} more files."


def _yaml(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _sort_files(files: Sequence[AnyPath]) -> dict[str, list[AnyPath]]:
    """Sorts the files into splits by their names. The training split comes first."""
    splits: dict[str | None, list[AnyPath]] = {}
    for file in files:
        splits.setdefault(split_named_by(file), []).append(file)
    if "train" in splits:
        splits[CORPUS] = [file for file in splits.get(None, ()) if file.name.lower().partition(".")[0] in _CORPORA]
    if not (train := splits.pop("train", None) or splits.get(None)):
        return {"train": list(files)}
    return {"train": train} | {split: own for split, own in splits.items() if split}
