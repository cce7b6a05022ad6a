"""The task of some rows, the fields that it reads, and how their labels are written."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from statistics import fmean

from raytrain.data.formats.conll import are_chunks
from raytrain.data.reader import reader_of
from raytrain.data.records import (
    CHAT_FIELDS,
    PROMPT_FIELDS,
    TAG,
    Record,
    as_list,
    better_and_worse,
    flags_of,
    spelling,
    value_at,
)
from raytrain.data.tools import is_label_studio, verdict_of
from raytrain.errors import RowError, UserError
from raytrain.init import names as naming
from raytrain.init.sample import Guess, Guesses
from raytrain.job import Job
from raytrain.tasks.preference.spec import PROMPTS
from raytrain.tasks.registry import TASKS
from raytrain.tasks.retrieval import names as usual
from raytrain.tasks.sequence.numbers import parse_number
from raytrain.tasks.spec import Answer, TaskSpec

_MOST_WHOLE_CLASSES = 200
_MOST_RATINGS = 11
_REPLIES = ("response", "completion", "output", "reply", "conversation")
_YEARS = range(1400, 2101)
_NOT_INPUTS = re.compile(
    r"(.*[_. ])?(id|idx|index|url|uuid|annotator|lead_time)|label_.*|unnamed.*|_.*|(meta|config)\..*|",
    re.IGNORECASE,
)
_DATE_WORD = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6}+"
_NOT_WORDS = re.compile(
    rf"(?=.*\d)(?:[-+\d\s:./,]|{_DATE_WORD}|utc|gmt|[ap]m|(?<=\d)(?:t(?=\d)|z|st|nd|rd|th))++|[\da-f-]{{16,}}|https?://\S+|\S+@\S+",
    re.IGNORECASE,
)
"""This matches numbers, times, hashes and addresses."""

_AS_CHATS = {
    "causal_lm.chat": Guess(True, "in the model's chat template; false joins prompt and completion as they are")
}

_Columns = dict[str, list[object]]


def task_for(answer: Answer) -> TaskSpec:
    return next(spec for spec in TASKS.values() if spec.answer == answer)


def guess_answer(rows: Sequence[Record], job: Job, given: Answer | None) -> tuple[Answer, Guesses]:
    """Returns the kind of answer that the rows hold, and the keys to read it. `given` is that of the user's task."""
    if given in (None, "vector", "relevance") and (searched := _query_keys(rows, job, given)):
        return searched
    if given in (None, "text", "continuation") and (found := _preference_keys(rows, job, given or "continuation")):
        return (given, found) if given else ("preference", _as_pairs(found))
    if given == "preference":
        return given, _as_pairs(_preference_keys(rows, job, "continuation"))
    if given in (None, "continuation") and (keys := _language_keys(rows, job, is_given=bool(given))) is not None:
        return "continuation", keys
    if given in (None, "spans"):
        if job.data.token_columns:
            return "spans", {}
        if names := _token_columns(rows):
            return "spans", {"data.token_columns": Guess(names, "one token a row: sentence, token, tag")}
        if given or has_spans(rows):
            return "spans", _span_fields(rows)
    if given in (None, "class") and all(_is_predicted(row, job) for row in rows):
        texts = _texts(_columns(rows), ["prediction"])
        read = naming.pair_among(texts) or (naming.inputs_among(texts) or texts)[:1]
        return "class", _fields(**dict(zip(("text", "text_pair"), read, strict=False)))
    rows = _answered(rows, job)
    columns = _columns(rows)
    if "func_name" in columns:
        return "text", {"data.preset": Guess("code_to_name", "reads the rows as they are published")}
    fields = job.data.fields
    told = {*as_list(fields.text), fields.text_pair, fields.source} - {"text", "text_pair", "source"}
    named = naming.answers_among([name for name in columns if name not in told])
    named = [name for name in (fields.label, fields.target) if name in columns and name != "target"] or named
    flags = [name for name, values in columns.items() if flags_of(values)]
    if len(flags) > 1 and not named and (texts := _texts(columns, flags)):
        return "class", _fields(text=texts[0]) | {
            "data.one_hot": Guess(True, "each class has a column of 0 and 1"),
            "data.label_names": Guess(flags, "those columns"),
        }
    varied = [name for name in reversed(columns) if _distinct(columns[name]) > 1 and not _are_times(columns[name])]
    varied = [name for name in varied if name not in told]
    inputs = naming.inputs_among([name for name in _texts(columns, ()) if not _are_classes(columns[name])])
    others = naming.likely_answers_among(varied)[:1] or [name for name in varied if name not in inputs] or inputs[1:]
    label = next(iter(named), None) or min(others, key=lambda name: _distinct(columns[name]), default="")
    if not label or not (texts := _texts(columns, [label])):
        raise UserError(
            f"DATA: cannot tell which is the text and which the answer among the fields {list(rows[0])[:12]}; "
            "name them, as in: raytrain init DATA data.fields.text=body data.fields.label=topic"
        )
    lists = [
        name for name in _holding(columns, list) if re.fullmatch(r"(choices|options|endings)(\.text)?", name.lower())
    ]
    if lists and any(_picks(value_at(row, label), value_at(row, lists[0])) for row in rows):
        texts = naming.inputs_among(texts) or texts
        roles = {"question" if naming.says(name, ("question", "stem")) else "context": name for name in reversed(texts)}
        return "choice", _fields(choices=lists[0], label=label, **roles) | _first_choice(rows, label, lists[0])
    lengths = {name: fmean(len(str(value)) for value in columns[name]) for name in texts}
    long = [name for name in texts if lengths[name] > max(lengths.values()) / 2]
    sentences = [name for name in long if len([*filter(None, columns[name])]) == len(rows)] or long
    inputs = [name for name in naming.inputs_among(texts) if name in sentences or not _are_classes(columns[name])]
    if (answer := given or _kind_of(label, columns[label])) in ("text", "continuation"):
        keys = _fields(source=(inputs or sentences)[0], target=label)
        return answer, keys if answer == "text" else keys | _AS_CHATS
    read = naming.pair_among(texts) or inputs[:2] or sentences
    return answer, _fields(**dict(zip(("text", "text_pair"), read, strict=False)), label=label)


def _query_keys(rows: Sequence[Record], job: Job, given: Answer | None) -> tuple[Answer, Guesses] | None:
    """Unasked, only the names that leave no doubt count: a `question` with an `answer` may be for any task."""
    fields, columns = job.data.fields, _columns(rows)
    label = usual.first_called(columns, (fields.label.lower(), *usual.LABELS))
    values = [each for own in columns.get(label or "", ()) for each in (own if isinstance(own, list) else [own])]
    has_numbers = bool(values) and (_are_numbers(values) or bool(flags_of(values)))
    if given or fields.query:
        answer: Answer = given or ("relevance" if has_numbers else "vector")
        query = fields.query or usual.first_called(columns, usual.QUERIES)
        passage = (
            fields.positive or fields.document or usual.first_called(columns, (*usual.POSITIVES, *usual.DOCUMENTS))
        )
        others = [name for name in _texts(columns, ()) if name not in (query, passage, *usual.negatives_among(columns))]
        others = [
            name for name in dict.fromkeys([*naming.pair_among(others), *others]) if not _are_classes(columns[name])
        ]
        roles = ["query"] * (not query) + ["document" if has_numbers else "positive"] * (not passage)
        if len(others) < len(roles):
            raise UserError(
                f"DATA: cannot tell the query and its passage among the fields {list(rows[0])[:12]}; "
                "name them, as in: raytrain init DATA data.fields.query=title data.fields.positive=body"
            )
        return answer, _fields(**dict(zip(roles, others, strict=False)))
    if (fields.text, fields.source) != ("text", "source") or not (
        query := usual.first_called(columns, usual.QUERIES[:3])
    ):
        return None
    if usual.first_called(columns, usual.POSITIVES[:3]):
        return "vector", {}
    if query.lower() == "query" and usual.first_called(columns, usual.DOCUMENTS[:6]) and (has_numbers or not label):
        return "relevance" if label else "vector", {}
    return None


def _as_pairs(of_chosen: Guesses) -> Guesses:
    """Of the keys for learning the better answer alone, the task `preference` needs only an unusual prompt's name."""
    named = of_chosen["data.fields"].value if "data.fields" in of_chosen else {}
    source = named.get("source", "prompt") if isinstance(named, dict) else "prompt"
    return (_fields(source=source) if source not in PROMPTS else {}) | (
        _AS_CHATS if of_chosen.keys() & _AS_CHATS else {}
    )


def _preference_keys(rows: Sequence[Record], job: Job, answer: Answer) -> Guesses:
    """Returns the keys for rows that have a better and a worse answer, and none for other rows."""
    fields = job.data.fields
    columns = _columns(rows)
    wholes = {name: [row[name] for row in rows if row.get(name) is not None] for name in rows[0]}
    chats = [name for name, values in wholes.items() if any(_is_chat(each) or _is_chat([each]) for each in values)]
    texts = [name for name in wholes if name in chats or name in _texts(columns, ())]
    if fields.target != "target" or fields.label != "label" or ("label" in columns and "chosen" not in columns):
        return {}
    if not (pair := better_and_worse(*texts)):
        two = naming.numbered_pair([name for name in texts if naming.says(name, _REPLIES)])
        if two and (len(texts) > 2 or chats):
            raise UserError(
                f"DATA: this is preference data, but no name tells whether '{two[0]}' or '{two[1]}' is the better "
                "answer; put that one in a field 'chosen' and the other in 'rejected', or name the field to learn "
                "with data.fields.target or data.fields.label"
            )
        return {}
    asked = [name for name in texts if name not in pair and not better_and_worse(name, pair[0])]
    asked = [name for name in asked if name not in chats or wholes[name] != wholes[pair[0]]]
    whole_chats = pair[0] in chats and all(isinstance(each, list) and each[1:] for each in wholes[pair[0]])
    varied = [name for name in asked if not _are_classes(wholes[name]) and name not in ("system", "source")]
    inputs = [*(name for name in asked if name in chats), *naming.inputs_among(varied), *varied[: not whole_chats]]
    why = f"preference data: '{pair[0]}' is learnt, and '{pair[1]}' is not read"
    if answer == "text" and (chats or not inputs):
        raise UserError("DATA: this is preference data whose answers are whole chats, which only task=causal_lm reads")
    if not inputs:
        return {"data.fields": Guess({"text": pair[0]}, why)}
    source = "instruction" if "instruction" in inputs and inputs[0] == "input" else inputs[0]
    as_chats = _AS_CHATS if answer != "text" and source not in chats and not whole_chats else {}
    return {"data.fields": Guess({"source": source, "target": pair[0]}, why)} | as_chats


def _language_keys(rows: Sequence[Record], job: Job, *, is_given: bool) -> Guesses | None:
    """Returns the keys for chats, prompts with completions under their usual names, or bare texts; otherwise None."""
    columns, fields = _columns(rows), job.data.fields
    chats = [name for name in _holding(columns, list) if any(map(_is_chat, columns[name]))]
    # KTO's data marks each answer as good or bad.
    has_verdicts = "label" in _holding(columns, bool) and ("completion" in columns or set(chats) & set(CHAT_FIELDS))
    if (fields.label in columns and not has_verdicts) or (fields.source, fields.target) != ("source", "target"):
        return _AS_CHATS if is_given and {fields.source, fields.target} <= columns.keys() else None
    if any(set(pair) <= columns.keys() for pair in PROMPT_FIELDS) and not set(chats) & set(CHAT_FIELDS):
        return {} if chats else _AS_CHATS
    if chats:
        return {} if set(chats) & set(CHAT_FIELDS) else _fields(text=chats[0])
    texts = _texts(columns, ())
    if is_given and texts and not set(naming.LABELS) & columns.keys() and (len(texts) == 1 or "text" in texts):
        return _fields(text="text" if "text" in texts else texts[0])
    others = [name for name in columns if name != "text"]
    is_bare = "text" in texts and all(_distinct(columns[name]) == 1 and name not in naming.LABELS for name in others)
    return {} if is_bare and len(rows) > 1 and not has_spans(rows) else None


def _is_predicted(row: Record, job: Job) -> bool:
    """Tells whether a classifier has labelled the row, and nobody else."""
    return "prediction" in row and isinstance(row.get("scores"), dict) and job.data.fields.label not in row


def _is_chat(value: object) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    layouts = ({"role", "content"}, {"from", "value"}, {"human", "assistant"})
    return isinstance(first, dict) and any(keys <= first.keys() for keys in layouts)


def _fields(**names: str) -> Guesses:
    own = {role: name for role, name in names.items() if name != role}
    return {"data.fields": Guess(own, "the names of your columns")} if own else {}


def _answered(rows: Sequence[Record], job: Job) -> list[Record]:
    """Returns the rows as training will see them, which differs if they come from a labelling tool."""
    tools, answered, errors = reader_of(job.replace({"task": task_for("class").name})), [], []
    for row in rows:
        is_verdict = verdict_of(row) and row.keys() & {"label", "accept", "_input_hash"}
        try:
            own = tools.adapt(row) if is_verdict or "answer" not in row else row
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
        is_remarks = name.lower() == "comments" and isinstance(value, list)  # As doccano exports them.
        if value is not None and not (is_remarks or _NOT_INPUTS.fullmatch(name)):
            columns.setdefault(name, []).append(value)
    return columns


def _flattened(row: Record, prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in row.items():
        yield from _flattened(value, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)]


def _texts(columns: _Columns, answers: Sequence[str]) -> list[str]:
    return [name for name in _holding(columns, str) if name not in answers and _are_words(columns[name])]


def _are_words(values: Sequence[object]) -> bool:
    return not (_match(_NOT_WORDS, values) or _are_numbers(values))


def _are_numbers(values: Sequence[object]) -> bool:
    """A column of prices may have many an `n/a` or `on request`, but those recur."""
    filled = {*map(spelling, values)} - {""}
    return bool(filled) and fmean(parse_number(text) is not None for text in filled) > 0.6


def _are_classes(values: Sequence[object]) -> bool:
    """Tells whether a few short values recur, as in a field `source` that names each row's site."""
    return _distinct(values) <= len(values) / 2 and fmean(len(str(value).split()) for value in values) < 3


def _match(form: re.Pattern[str], values: Sequence[object]) -> bool:
    return fmean(len(text) < 200 and bool(form.fullmatch(text)) for text in map(str, values)) > 0.8


def _are_times(values: Sequence[object]) -> bool:
    return _match(_NOT_WORDS, values) and not _are_numbers(values)


def _span_field(row: Record) -> str | None:
    """Returns the field with a list of objects that have offsets, or with a list of `[start, end, type]`."""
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


def _span_fields(rows: Sequence[Record]) -> Guesses:
    rows = [data if is_label_studio(row) and isinstance(data := row["data"], dict) else row for row in rows]
    columns, names = _columns(rows), {}
    marks = next(filter(None, (_span_field(row) or _tag_field(row) for row in rows)), "label")
    known = {"entities", "spans", "ner", "ner_tags", "tags", "labels", "output", "schema"}
    if not any(row.keys() & known for row in rows):
        names["label"] = marks
    if not columns.keys() & {"text", "input", "tokens", "tokenized_text", "words"}:
        texts = [name for name in (*_texts(columns, ()), *_holding(columns, list)) if name not in (marks, *known)]
        texts = naming.inputs_among(texts)[:1] or texts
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
    tags = [name for name in tags if not are_chunks(columns[name])] or tags
    if len(tags := naming.answers_among(tags)[:1] or tags) > 1:
        raise UserError(
            f"DATA: each row seems to be one token, but {' and '.join(map(repr, tags))} have tags; name the fields "
            f"of the sentence, the token and the tag, as in data.token_columns=[id,{token},{tags[0]}]"
        )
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


def _kind_of(name: str, answers: Sequence[object]) -> Answer:
    if _are_numbers(answers):
        return "class" if _are_class_numbers(name, [*map(spelling, answers)]) else "number"
    are_phrases = fmean(isinstance(answer, str) and " " in answer for answer in answers) > 0.5
    return "text" if are_phrases and _distinct(answers) > 0.8 * len(answers) else "class"


def _are_class_numbers(name: str, answers: Sequence[str]) -> bool:
    """Classes are numbered closely, mostly from 0 or 1. Prices, years and counts are not, or their name tells."""
    written = [text for text in answers if text != "-1" and parse_number(text)]
    if not all(text.removeprefix("-").isdecimal() for text in written):
        return False
    numbers = set(map(int, written))
    if naming.says(name, naming.CLASSES) or numbers <= {0, 1}:
        return True
    if naming.says(name, naming.QUANTITIES) or name.lower().startswith(("n_", "number", "no_of", "#")):
        return False
    if max(map(abs, numbers)) < _MOST_RATINGS:
        return True
    if naming.says(name, ("score", "rating", "value")) or all(number in _YEARS for number in numbers):
        return False
    span = max(numbers) - min(numbers) + 1
    if min(numbers) in (0, 1):
        return len(numbers) >= min(span, len(written)) / 2 and span <= _MOST_WHOLE_CLASSES
    return span <= 2 * len(numbers) and len(numbers) <= min(len(written) / 5, 2 * _MOST_RATINGS)


def _holding(columns: _Columns, kind: type) -> list[str]:
    return [name for name, values in columns.items() if fmean(isinstance(value, kind) for value in values) > 0.5]


def _distinct(values: Sequence[object]) -> int:
    return len(set(map(str, values)))
