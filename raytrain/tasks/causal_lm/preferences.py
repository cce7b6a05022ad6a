"""Rows with a better and a worse answer. A language model learns the better one."""

from typing import Any

from raytrain.data.formats.cells import decode_cell
from raytrain.data.records import ASSISTANT_ROLES, CHAT_FIELDS, PROMPT_FIELDS, Record, better_and_worse, value_at
from raytrain.job import Job

_COMPLETIONS = {"source": "target", **dict(reversed(PROMPT_FIELDS))}
"""Each field of a prompt has its completion in this field."""


def with_chosen(record: Record, job: Job) -> Record:
    """Puts the chosen answer where the task reads it. The record stays if it is there, or if the row has another."""
    return record | changes if (changes := _changes(record, job)) else record


def answer_field(record: Record, job: Job) -> str | None:
    """Returns the field that `with_chosen` takes the answer from, or whose turns the row's chat repeats."""
    field = _chosen_field(record, job)
    is_repeated = field in record and any(record.get(name) == record[field] for name in CHAT_FIELDS)
    return field if is_repeated or _changes(record, job) else None


def _chosen_field(record: Record, job: Job) -> str:
    fields = job.data.fields
    if fields.text != "text":
        return ""
    return fields.target if fields.target != "target" else (better_and_worse(*record) or ("",))[0]


def _changes(record: Record, job: Job) -> Record:
    fields, field = job.data.fields, _chosen_field(record, job)
    if not field or not isinstance(chosen := value_at(record, field), str | list | dict):
        return {}
    pair = better_and_worse(*record) or ()
    # Any other answer that looks like a message is JSON to be learnt as it is.
    turns = turns_of(decode_cell(chosen) if field in pair and isinstance(chosen, str) else chosen)
    is_whole_chat = bool(turns and turns[1:] and not is_answer(turns[0]))
    names = [fields.source] if fields.source != "source" else [*CHAT_FIELDS, *reversed(_COMPLETIONS)]
    asked = next((name for name in names if value_at(record, name) is not None), None)
    if asked == "source" and is_whole_chat:  # A corpus may note the `source` of each chat.
        asked = None
    if asked is None:  # The answer may include what was asked.
        is_alone = all(name in pair or not isinstance(value, str) for name, value in record.items())
        return {"messages": turns} if is_whole_chat else {"text": chosen} if is_alone and not turns else {}
    prompt = value_at(record, asked)
    before = turns_of(decode_cell(prompt) if turns and isinstance(prompt, str) else prompt)
    if asked in CHAT_FIELDS and fields.source == "source":
        if not before or is_answer(before[-1]):
            return {}
        turns = turns or [{"role": "assistant", "content": chosen}]
        return {asked: turns if turns[: len(before)] == before else before + turns}
    is_named = (fields.source, fields.target) != ("source", "target")
    answered = fields.target if is_named else _COMPLETIONS[asked]
    others = [answered, *(name for own, name in PROMPT_FIELDS if own == asked and not is_named)]
    if answered != field and any(value_at(record, name) is not None for name in others):
        return {}
    answer: object = chosen
    if turns and is_whole_chat:  # It begins with the prompt.
        prompt, answer = turns[:-1], turns[-1:]
    elif turns and before:
        prompt, answer = before, turns
    elif turns:
        answer = turns[0].get("content", turns[0].get("value")) if len(turns) == 1 else turns
    return {name: value for name, value in ((asked, prompt), (answered, answer)) if value != value_at(record, name)}


def turns_of(value: object) -> list[Record] | None:
    """Returns the turns if the value is a message or a list of them, and otherwise None."""
    turns: list[Any] = value if isinstance(value, list) else [value]
    return turns if turns and all(isinstance(each, dict) and each.keys() & {"role", "from"} for each in turns) else None


def is_answer(turn: Record) -> bool:
    return str(turn.get("role", turn.get("from"))).strip().lower() in ASSISTANT_ROLES
