"""`raytrain init`: a job that fits some data, from its files' names and its first rows."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from statistics import fmean

from raytrain.data.formats.jsonl import decode_line
from raytrain.data.formats.spool import read_rows
from raytrain.data.sources import find_files
from raytrain.errors import RowError, UserError
from raytrain.job import Fields, Job
from raytrain.storage.paths import AnyPath

_ROWS_READ, _FILES_COMPARED = 500, 8
_MOST_WHOLE_CLASSES = 200
_SPLIT_NAMES = {"test": r"test", "validation": r"val|valid|validation|dev|eval"}
_LABELS = (
    "label",
    "labels",
    "target",
    "class",
    "category",
    "intent",
    "sentiment",
    "score",
    "rating",
    "answer",
    "tags",
    "output",
)
_NOT_INPUTS = re.compile(r"(.*_)?(id|idx|index|url|uuid)|label_.*|unnamed.*|", re.IGNORECASE)
_MODELS = {"extraction": "fastino/gliner2-base-v1", "seq2seq": "google-t5/t5-small"}
_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_RATES = {"extraction": ("1e-5", "5e-4"), "seq2seq": ("3e-4", "3e-4")}

_Columns = dict[str, list[object]]
_Rows = Sequence[Mapping[str, object]]


def guess_job(source: str) -> str:
    """As commented YAML."""
    reader = Job.model_validate({"data": {"train": source}})
    splits = _sort_files(find_files(source, "DATA", reader))
    rows = list(islice(_records(splits["train"][0], reader), _ROWS_READ))
    if not rows:
        raise UserError(f"{splits['train'][0]}: no row can be read; raytrain check data.train=... says why")
    task, fields, preset = _guess_task(rows)
    fields = {key: name for key, name in fields.items() if name != getattr(Fields(), key)}
    sample = json.dumps(rows[:50], ensure_ascii=False)
    is_latin = sum(letter > "\u024f" for letter in sample) < len(sample) / 20
    model = _MODELS.get(task, _ENCODER) if is_latin or task == "seq2seq" else _MULTILINGUAL
    encoder_lr, head_lr = _RATES.get(task, ("1e-4", "2e-3"))
    files = {split: _yaml([str(file) for file in own] if own[1:] else str(own[0])) for split, own in splits.items()}
    lines = [
        f"# Guessed from the first {len(rows)} rows. raytrain check says whether it fits them all.",
        *_other_kinds(splits["train"], task, reader),
        f"name: {_yaml(_name_for(splits['train'][0], task))} # the run is runs/<name>; the same name resumes it",
        f"task: {task} # extraction, classification, regression, multiple_choice or seq2seq",
        "model:",
        f"  name: {model} # a hub id or a folder",
        "  max_length: 512 # tokens in a row; what is cut is counted",
        "data:",
        f"  train: {files['train']}",
        f"  validation: {files.get('validation', 0.1)} # selects the checkpoint: files, or a share of train",
        f"  test: {files.get('test', 'null')} # scored once, with the exported model",
        *([f"  fields: {_yaml(fields)} # what the rows call them"] if fields else []),
        *([f"  preset: {preset} # reads the rows as they are published"] if preset else []),
        "  on_error: fail # or skip, to list bad rows and go on",
        "train:",
        "  epochs: 3",
        "  batch_size: 32 # rows in a step, over all workers",
        f"  encoder_lr: {encoder_lr} # raytrain tune searches both rates",
        f"  head_lr: {head_lr}",
    ]
    return "\n".join(lines) + "\n"


def _name_for(file: AnyPath, task: str) -> str:
    """After the data, so that two corpora do not share a run's folder."""
    stem = file.name.partition(".")[0]
    name = file.absolute().parent.name if "train" in stem.lower() else stem
    return re.sub(r"[^\w-]+", "-", name).strip("-") or task


def _other_kinds(files: Sequence[AnyPath], task: str, reader: Job) -> Iterator[str]:
    for file in files[1:_FILES_COMPARED]:
        columns = _columns(list(islice(_records(file, reader), _ROWS_READ)))
        if columns and _has_spans(columns) != (task == "extraction"):
            yield f"# Warning: {_yaml(str(file))} seems to hold the rows of another task."


def _yaml(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _sort_files(files: Sequence[AnyPath]) -> dict[str, list[AnyPath]]:
    """By a word in the file's name, or by its folder's name."""
    splits: dict[str, list[AnyPath]] = {}
    for file in files:
        words = [*re.findall("[a-z]+", file.name.lower()), file.parent.name.lower()]
        named = (
            split
            for word in words
            for split, form in {"train": "train", **_SPLIT_NAMES}.items()
            if re.fullmatch(form, word)
        )
        splits.setdefault(next(named, "unnamed"), []).append(file)
    train = splits.pop("train", None) or splits.get("unnamed")
    return splits | {"train": train} if train else {"train": list(files)}


def _records(file: AnyPath, reader: Job) -> Iterator[dict[str, object]]:
    for _, row in read_rows(file, reader):
        with suppress(RowError):  # Bad rows are for `check` to tell of.
            if isinstance(row, str | dict):
                yield decode_line(row.encode(errors="surrogatepass"))[0] if isinstance(row, str) else row


def _columns(rows: _Rows) -> _Columns:
    columns: _Columns = {}
    for name, value in chain.from_iterable(row.items() for row in rows):
        if value is not None and not _NOT_INPUTS.fullmatch(name):
            columns.setdefault(name, []).append(value)
    return columns


def _guess_task(rows: _Rows) -> tuple[str, dict[str, str], str | None]:
    """The task, its fields, and its preset."""
    if _has_spans(columns := _columns(rows)):
        return "extraction", {}, None
    if "func_name" in columns:
        return "seq2seq", {}, "code_to_name"
    named = (name for wanted in _LABELS for name in columns if name.lower() == wanted)
    label = next(named, None) or min(reversed(columns), key=lambda name: _distinct(columns[name]), default="")
    texts = [name for name in _holding(columns, str) if name != label]
    if not texts:
        raise UserError(f"DATA: a text and an answer cannot be told among the fields {_yaml(list(rows[0])[:12])}")
    lists = [name for name in _holding(columns, list) if name.lower() in ("choices", "options", "endings")]
    if lists and any(_picks(row.get(label), row.get(lists[0])) for row in rows):
        roles = {"question" if name.lower() == "question" else "context": name for name in reversed(texts)}
        return "multiple_choice", {"choices": lists[0], "label": label} | roles, None
    lengths = {name: fmean(len(str(value)) for value in columns[name]) for name in texts}
    sentences = [name for name in texts if lengths[name] > max(lengths.values()) / 2 and all(columns[name])] or texts
    if (task := _task_for(columns[label])) == "seq2seq":
        return task, {"source": sentences[0], "target": label}, None
    return task, dict(zip(("text", "text_pair"), sentences, strict=False)) | {"label": label}, None


def _has_spans(columns: _Columns) -> bool:
    labels = (value for name in ("label", "labels") for value in columns.get(name, ()))
    return bool(
        columns.keys() & {"tokens", "tokenized_text", "entities", "spans", "ner", "ner_tags"}
        or {"output", "schema"}.intersection(_holding(columns, dict))
        or any(isinstance(value, list) and value and isinstance(value[0], list | dict) for value in labels)
    )


def _picks(answer: object, choices: object) -> bool:
    return isinstance(choices, list) and (str(answer).isdecimal() or answer in choices)


def _task_for(answers: Sequence[object]) -> str:
    numbers = list(map(_number, answers))
    if fmean(number is not None for number in numbers) > 0.9:
        is_scale = _distinct(answers) > _MOST_WHOLE_CLASSES or any(number % 1 for number in numbers if number)
        return "regression" if is_scale else "classification"
    are_phrases = fmean(isinstance(answer, str) and " " in answer for answer in answers) > 0.5
    return "seq2seq" if are_phrases and _distinct(answers) > 0.8 * len(answers) else "classification"


def _holding(columns: _Columns, kind: type) -> list[str]:
    return [name for name, values in columns.items() if fmean(isinstance(value, kind) for value in values) > 0.5]


def _distinct(values: Sequence[object]) -> int:
    return len(set(map(str, values)))


def _number(value: object) -> float | None:
    try:
        return float(str(value).replace(",", "."))
    except ValueError:
        return None
