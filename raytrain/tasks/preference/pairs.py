"""Reading a record as two rows of a language model, one for each answer."""

from typing import NamedTuple

from raytrain.data.formats.cells import decode_cell
from raytrain.data.records import better_and_worse, has, value_at
from raytrain.data.unread import Watched
from raytrain.errors import RowError
from raytrain.job import Job
from raytrain.tasks.causal_lm.parse import RowParser
from raytrain.tasks.causal_lm.preferences import is_answer, turns_of
from raytrain.tasks.causal_lm.rows import Chat, Row
from raytrain.tasks.fields import Record, brief, fields_of
from raytrain.tasks.preference.spec import PROMPTS

REFERENCE = "raytrain_reference"
"""An annotated record has `Preference.reference` in this field."""
_OF_A_CHAT = ("system", "history", "tools", "functions", "chat_template_kwargs", "images", "image", "videos", "audios")


class Preference(NamedTuple):
    chosen: Row
    rejected: Row
    reference: float = 0.0
    """The log-probability of the chosen answer less that of the rejected one, under the starting model."""


class PairParser:
    def __init__(self, job: Job) -> None:
        self._fields = job.data.fields
        self._parser = RowParser(job.replace({"data.fields": {}}))

    def parse(self, record: Record) -> Preference:
        fields, usual = self._fields, better_and_worse(*record) or ("chosen", "rejected")
        names = fields.chosen or usual[0], fields.rejected or usual[1]
        for name, key in zip(names, ("chosen", "rejected"), strict=True):
            if value_at(record, name) is None:
                has_fields = fields_of(record) or "none"
                raise RowError(f"the field '{name}' is missing (the row has {has_fields}); data.fields.{key} names it")
        reference = record.get(REFERENCE)
        chosen, rejected = (self._side(record, name) for name in names)
        return Preference(chosen, rejected, reference if isinstance(reference, float) else 0.0)

    def prompt(self, record: Record) -> Row:
        """Returns what is asked, whatever answers the row has."""
        if self._prompt_field(record):
            return self._parsed(record, self._asked(record, None))
        name = self._fields.chosen or (better_and_worse(*record) or ("chosen",))[0]
        return self._side(record, name) if value_at(record, name) is not None else self._parser.parse(record)

    def _side(self, record: Record, name: str) -> Row:
        given = value_at(record, name)
        turns = turns_of(decode_cell(given) if isinstance(given, str) else given)
        if not (turns or isinstance(given, str)):
            raise RowError(f"'{name}' should be a text or messages, not {brief(given)}")
        if not (turns or str(given).strip()):
            raise RowError(f"'{name}' is empty")
        if turns and not is_answer(turns[0]):  # It is the whole chat, which any prompt only repeats.
            for field in (each for each in PROMPTS if _is_part_of(dict.get(record, each), turns)):
                record.get(field)
            return self._parsed(record, {"messages": turns})
        if self._prompt_field(record):
            return self._parsed(record, self._asked(record, turns or given))
        if turns or self._fields.source != "source":
            asked = "prompt" if self._fields.source == "source" else self._fields.source
            raise RowError(
                f"the field '{asked}' is missing (the row has {fields_of(record)}); data.fields.source names it"
            )
        return self._parser.parse({"text": given})

    def _prompt_field(self, record: Record) -> str | None:
        if (named := self._fields.source) != "source":
            return named if value_at(record, named) is not None else None
        return next((name for name in PROMPTS if has(record, name)), None)

    def _asked(self, record: Record, answer: object) -> Record:
        """Returns a record of the task causal_lm."""
        prompt = value_at(record, field := str(self._prompt_field(record)))
        if turns := turns_of(decode_cell(prompt) if isinstance(prompt, str) else prompt):
            return {"prompt": turns, "completion": answer}
        if field == "instruction" and not turns_of(answer):
            return {"instruction": prompt, "input": record.get("input"), "output": answer}
        added = record.get("input") if field == "instruction" else None
        return {"prompt": f"{prompt}\n{added}" if added else prompt, "completion": answer}

    def _parsed(self, record: Record, own: Record) -> Row:
        watched = Watched({name: dict.get(record, name) for name in _OF_A_CHAT if name in record} | own)
        row = self._parser.parse(watched)
        for name in watched.read - own.keys():  # So that they count as read.
            record.get(name)
        return row


def _is_part_of(prompt: object, turns: list[Record]) -> bool:
    if isinstance(prompt, str):
        return any(prompt == turn.get("content", turn.get("value")) for turn in turns)
    return isinstance(prompt, list) and prompt == turns[: len(prompt)]


def shown_answer(row: Row) -> str:
    return str(row.messages[-1]["content"] if isinstance(row, Chat) else row[-1])
