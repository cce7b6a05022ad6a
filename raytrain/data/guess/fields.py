"""The task of some rows, the fields that it reads, and how their labels are written."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from statistics import fmean

from raytrain.data.doubts import is_few, is_scale, separator_in
from raytrain.data.formats.conll import TAG
from raytrain.data.guess.sample import Guess, Guesses
from raytrain.data.records import CHAT_FIELDS, PROMPT_FIELDS, Record, flags_of, spelling, value_at
from raytrain.data.tools import from_tool, is_label_studio, verdict_of
from raytrain.errors import RowError, UserError
from raytrain.job import SPAN_TASKS, TEXT_TASKS, Job

_MOST_WHOLE_CLASSES = 200
_LABELS = "label labels target class category intent sentiment score rating answer answerkey tags output".split()
_NOT_INPUTS = re.compile(
    r"(.*[_. ])?(id|idx|index|url|uuid|annotator|lead_time|comments)|label_.*|unnamed.*|_.*|(meta|config)\..*|",
    re.IGNORECASE,
)
_DATE_WORD = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6}+"
_NOT_WORDS = re.compile(
    rf"(?=.*\d)(?:[-+\d\s:./,]|{_DATE_WORD}|utc|gmt|[ap]m|(?<=\d)(?:t(?=\d)|z|st|nd|rd|th))++|[\da-f-]{{16,}}|https?://\S+|\S+@\S+",
    re.IGNORECASE,
)
"""Numbers, times, hashes and addresses."""

_AS_CHATS = {
    "causal_lm.chat": Guess(True, "in the model's chat template; false joins prompt and completion as they are")
}

_Columns = dict[str, list[object]]


def guess_task(rows: Sequence[Record], reader: Job, given: str | None) -> tuple[str, Guesses]:
    """`given` is the task, if the user named it."""
    if given in (None, "causal_lm") and (keys := _language_keys(rows, reader, is_given=bool(given))) is not None:
        return "causal_lm", keys
    if given in (None, *SPAN_TASKS):
        if names := _token_columns(rows):
            return "extraction", {"data.token_columns": Guess(names, "one token a row: sentence, token, tag")}
        if given or has_spans(rows):
            return "extraction", _extraction_fields(rows)
    rows = _answered(rows, reader)
    columns = _columns(rows)
    if "func_name" in columns:
        return "seq2seq", {"data.preset": Guess("code_to_name", "reads the rows as they are published")}
    named = [name for wanted in _LABELS for name in columns if name.lower().rpartition(".")[2] == wanted]
    fields = reader.data.fields
    named = [name for name in (fields.label, fields.target) if name in columns and name != "target"] or named
    flags = [name for name, values in columns.items() if flags_of(values)]
    if len(flags) > 1 and not named and (texts := _texts(columns, flags)):
        return "classification", _fields(text=texts[0]) | {
            "data.one_hot": Guess(True, "each class has a column of 0 and 1"),
            "data.label_names": Guess(flags, "those columns"),
        }
    varied = [name for name in reversed(columns) if _distinct(columns[name]) > 1 and not _are_times(columns[name])]
    label = next(iter(named), None) or min(varied, key=lambda name: _distinct(columns[name]), default="")
    if not label or not (texts := _texts(columns, [label])):
        raise UserError(
            f"DATA: cannot tell which is the text and which the answer among the fields {list(rows[0])[:12]}; "
            "name them, as in: raytrain init DATA data.fields.text=body data.fields.label=topic"
        )
    lists = [
        name for name in _holding(columns, list) if re.fullmatch(r"(choices|options|endings)(\.text)?", name.lower())
    ]
    if lists and any(_picks(value_at(row, label), value_at(row, lists[0])) for row in rows):
        roles = {"question" if name.lower() == "question" else "context": name for name in reversed(texts)}
        return "multiple_choice", _fields(choices=lists[0], label=label, **roles) | _first_choice(rows, label, lists[0])
    lengths = {name: fmean(len(str(value)) for value in columns[name]) for name in texts}
    long = [name for name in texts if lengths[name] > max(lengths.values()) / 2]
    sentences = [name for name in long if len([*filter(None, columns[name])]) == len(rows)] or long
    if (task := given or _task_for(columns[label])) in TEXT_TASKS:
        return task, _fields(source=sentences[0], target=label) | (_AS_CHATS if task == "causal_lm" else {})
    return task, _fields(**dict(zip(("text", "text_pair"), sentences, strict=False)), label=label)


def _language_keys(rows: Sequence[Record], reader: Job, *, is_given: bool) -> Guesses | None:
    """None unless the rows are chats, prompts with completions under their usual names, or texts without an answer."""
    columns, fields = _columns(rows), reader.data.fields
    if fields.label in columns or (fields.source, fields.target) != ("source", "target"):
        return _AS_CHATS if is_given and {fields.source, fields.target} <= columns.keys() else None
    chats = [name for name in _holding(columns, list) if any(map(_is_chat, columns[name]))]
    if any(set(pair) <= columns.keys() for pair in PROMPT_FIELDS) and not set(chats) & set(CHAT_FIELDS):
        return {} if chats else _AS_CHATS
    if chats:
        return {} if set(chats) & set(CHAT_FIELDS) else _fields(text=chats[0])
    texts = _texts(columns, ())
    if is_given and texts and not set(_LABELS) & columns.keys() and (len(texts) == 1 or "text" in texts):
        return _fields(text="text" if "text" in texts else texts[0])
    others = [name for name in columns if name != "text"]
    is_bare = "text" in texts and all(_distinct(columns[name]) == 1 and name not in _LABELS for name in others)
    return {} if is_bare and len(rows) > 1 and not has_spans(rows) else None


def _is_chat(value: object) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ({"role", "content"} <= first.keys() or {"from", "value"} <= first.keys())


def _fields(**names: str) -> Guesses:
    own = {role: name for role, name in names.items() if name != role}
    return {"data.fields": Guess(own, "the names of your columns")} if own else {}


def _answered(rows: Sequence[Record], reader: Job) -> list[Record]:
    """As training will see them, if they come from a labelling tool."""
    job, answered, errors = reader.replace({"task": "classification"}), [], []
    for row in rows:
        is_verdict = verdict_of(row) and row.keys() & {"label", "accept", "_input_hash"}
        try:
            own = from_tool(row, job) if is_verdict or "answer" not in row else row
        except RowError as error:
            errors.append(error)
            continue
        hidden = ("answer", "options", "accept") if is_verdict else ("data",) if is_label_studio(row) else ()
        answered.append({name: value for name, value in own.items() if name not in hidden})
    if not answered:
        raise UserError(f"DATA: none of the first rows has an answer to learn; of the first, {errors[0]}")
    return answered


def _columns(rows: Sequence[Record]) -> _Columns:
    columns: _Columns = {}
    for name, value in (each for row in rows for each in _flattened(row)):
        if value is not None and not _NOT_INPUTS.fullmatch(name):
            columns.setdefault(name, []).append(value)
    return columns


def _flattened(row: Record, prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in row.items():
        yield from _flattened(value, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)]


def _texts(columns: _Columns, answers: Sequence[str]) -> list[str]:
    return [name for name in _holding(columns, str) if name not in answers and not _match(_NOT_WORDS, columns[name])]


def _match(form: re.Pattern[str], values: Sequence[object]) -> bool:
    return fmean(len(text) < 200 and bool(form.fullmatch(text)) for text in map(str, values)) > 0.8


def _are_times(values: Sequence[object]) -> bool:
    return _match(_NOT_WORDS, values) and _number(values[0]) is None


def _span_field(row: Record) -> str | None:
    """The one with a list of objects that have offsets, or of `[start, end, type]`."""
    for name, value in _flattened(row):
        first = value[0] if isinstance(value, list) and value else None
        if isinstance(first, dict) and first.keys() & {"start", "start_offset"} and name != "tokens":
            return name
        if isinstance(first, list) and list(map(type, first)) == [int, int, str]:
            return name
    return None


def has_spans(rows: Sequence[Record]) -> bool:
    for row in rows:
        if is_label_studio(row):
            if "'start':" in str(row["annotations"]):
                return True
        elif (
            any(isinstance(row.get(name), list) for name in ("tokens", "tokenized_text", "spans", "ner", "ner_tags"))
            or any(isinstance(row.get(name), dict) for name in ("output", "schema"))
            or isinstance(row.get("entities"), list | dict)
            or _span_field(row)
            or _tag_field(row)
        ):
            return True
    return False


def _tag_field(row: Record) -> str | None:
    lists = {name: value for name, value in row.items() if isinstance(value, list) and "O" in value}
    return next((name for name, tags in lists.items() if all(TAG.fullmatch(str(tag)) for tag in tags)), None)


def _extraction_fields(rows: Sequence[Record]) -> Guesses:
    rows = [data if is_label_studio(row) and isinstance(data := row["data"], dict) else row for row in rows]
    columns, names = _columns(rows), {}
    marks = next(filter(None, (_span_field(row) or _tag_field(row) for row in rows)), "label")
    usual = {"entities", "spans", "ner", "ner_tags", "tags", "labels", "output", "schema"}
    if not any(row.keys() & usual for row in rows):
        names["label"] = marks
    if not columns.keys() & {"text", "input", "tokens", "tokenized_text", "words"}:
        texts = [name for name in (*_texts(columns, ()), *_holding(columns, list)) if name not in (marks, *usual)]
        names["text"] = max(texts, key=lambda name: len(str(columns[name])), default="text")
    return _fields(**names)


def _token_columns(rows: Sequence[Record]) -> list[str] | None:
    columns = {name: [row.get(name) for row in rows] for name in rows[0]}
    words = [name for name, values in columns.items() if all(len(spelling(each).split()) <= 1 for each in values)]
    tags = [name for name in words if columns[name].count("O") > len(rows) / 4 and _distinct(columns[name]) > 1]
    tokens = [name for name in _holding(columns, str) if name in words and name not in tags]
    tokens = [name for name in tokens if not (_NOT_INPUTS.fullmatch(name) or _match(_NOT_WORDS, columns[name]))]
    if not (tags and tokens) or any(" " in str(rows[0].get(name)) for name in ("text", "sentence")):
        return None
    token = max(tokens, key=lambda name: ("word" in name.lower() or "token" in name.lower(), _distinct(columns[name])))
    runs = {name: [key for key, _ in groupby(filter(None, map(spelling, own)))] for name, own in columns.items()}
    ids = [name for name, own in runs.items() if 0 < len(own) == len(set(own)) <= len(rows) / 2]
    if not (ids := [name for name in ids if name not in (token, *tags)]):
        raise UserError(
            f"DATA: each row seems to be one token, with its tag in '{tags[-1]}', but no field tells the sentences "
            "apart; add one and name it in data.token_columns, or save the file as CoNLL"
        )
    return [max(ids, key=lambda name: len(runs[name])), token, tags[-1]]


def _picks(answer: object, choices: object) -> bool:
    return isinstance(choices, list) and (bool(re.fullmatch(r"\d+|[A-Z]", spelling(answer))) or answer in choices)


def _first_choice(rows: Sequence[Record], label: str, choices: str) -> Guesses:
    pairs = [(value_at(row, label), own) for row in rows if isinstance(own := value_at(row, choices), list)]
    marks = [(spelling(answer), len(own)) for answer, own in pairs if answer is not None and answer not in own]
    if marks and all(len(mark) == 1 and mark.isalpha() for mark, _ in marks):
        return {"data.first_choice": Guess("A", "the answers are letters")}
    if any(mark == str(count) for mark, count in marks) and all(mark != "0" for mark, _ in marks):
        return {"data.first_choice": Guess(1, "no answer is 0, and some equal the number of choices")}
    return {}


def _task_for(answers: Sequence[object]) -> str:
    numbers = list(map(_number, answers))
    if fmean(number is not None for number in numbers) > 0.9 and all(str(each).count(",") < 2 for each in answers):
        is_real = _distinct(answers) > _MOST_WHOLE_CLASSES or any(number % 1 for number in numbers if number)
        return "regression" if is_real else "classification"
    are_phrases = fmean(isinstance(answer, str) and " " in answer for answer in answers) > 0.5
    return "seq2seq" if are_phrases and _distinct(answers) > 0.8 * len(answers) else "classification"


def guess_labels(task: str, splits: Sequence[Sequence[object]]) -> Guesses:
    """From the labels in each split's first rows, the training split's first."""
    labels, keys, marks = splits[0], Guesses(), {}
    names = {spelling(label) for label in labels if not isinstance(label, list | None)} - {""}
    if task == "classification":
        lists = [label for label in labels if isinstance(label, list)]
        if sum(len(label) > 1 and bool(flags_of(label)) for label in lists) > 0.9 * len(labels):
            keys["data.one_hot"] = Guess(True, "each label is a list of 0 and 1; name its places with label_names")
        elif found := separator_in(sorted(names)):
            keys["data.label_separator"] = Guess(found[0], f"as in {found[1][:40]!r}")
        elif is_few(lists.count([]), len(labels)) and all(len(label) < 2 for label in lists):
            marks["[]"] = "a few rows have an empty list, and none has two labels"
    if any(own and {*map(spelling, own)} == {"-1"} for own in splits):
        marks["-1"] = "a whole split has only -1"
    elif "-1" in names and task != "regression" and (task == "multiple_choice" or not is_scale(names)):
        marks["-1"] = "-1 stands beside classes that count from 0"
    if names and "data.label_separator" not in keys and any(not spelling(label) for label in labels):
        marks[""] = "some rows have an empty label"
    why = "; ".join([*marks.values(), "such rows are neither trained on nor scored"])
    return keys | ({"data.no_label": Guess(list(marks), why)} if marks else {})


def _holding(columns: _Columns, kind: type) -> list[str]:
    return [name for name, values in columns.items() if fmean(isinstance(value, kind) for value in values) > 0.5]


def _distinct(values: Sequence[object]) -> int:
    return len(set(map(str, values)))


def _number(value: object) -> float | None:
    try:
        return float(str(value).replace(",", "."))
    except ValueError:
        return None
