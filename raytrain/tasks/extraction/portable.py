"""What prediction takes: schemas in the form of `gliner2.Schema.from_dict`, and rows that have no answers."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, TypeVar

import orjson
from pydantic import ValidationError

from raytrain.errors import RowError
from raytrain.tasks.extraction.gliner2_compat import checked_schema
from raytrain.tasks.fields import Record, brief, composed
from raytrain.tasks.spans.parse import checked_name
from raytrain.tasks.spans.row_layouts import text_to_predict
from raytrain.tasks.spans.rows import Kind, Question, Row

_T = TypeVar("_T")
_CACHED_SCHEMAS = 256
_OF_A_RECORD = ("cardinality", "exclusive")


def with_all_labels_described(question: Question) -> Question:
    """In a schema, a classification describes all of its labels or none."""
    if question.kind != "classification" or not question.descriptions:
        return question
    return replace(question, descriptions={label: question.descriptions.get(label, label) for label in question.fields})


def portable_schema(questions: Sequence[Question], threshold: float = 0.5) -> Record:
    """Returns the questions as `gliner2.Schema.from_dict` takes them."""

    def of_kind(kind: Kind) -> Iterator[Question]:
        return (question for question in questions if question.kind == kind)

    def described(description: str | None) -> dict[str, str]:
        return {"description": description} if description else {}

    def structure_field(question: Question, name: str) -> Record:
        choices = {"choices": question.choices[name]} if name in question.choices else {}
        field = {"name": name, "dtype": question.dtype(name), **choices, **described(question.descriptions.get(name))}
        return field | (question.record["fields"].get(name, {}) if question.record else {})

    def structure(question: Question) -> Record:
        record = {key: value for key, value in (question.record or {}).items() if value and key != "fields"}
        return {"fields": [structure_field(question, name) for name in question.fields], **record}

    def classification(question: Question) -> Record:
        labels = with_all_labels_described(question).descriptions or question.fields
        given: Record = {"prompt": question.prompt, "examples": question.examples}
        given |= {"cls_threshold": threshold} if threshold != 0.5 else {}
        optional = {key: value for key, value in given.items() if value}
        return {"task": question.name, "labels": labels, "multi_label": question.multi_label, **optional}

    schema = {
        "structures": {question.name: structure(question) for question in of_kind("structure")},
        "entities": {
            name: described(question.descriptions.get(name))
            for question in of_kind("entity")
            for name in question.fields
        },
        "relations": {question.name: described(question.prompt) for question in of_kind("relation")},
        "classifications": [classification(question) for question in of_kind("classification")],
    }
    return {key: value for key, value in schema.items() if value}


def questions_of(schema: object) -> list[Question]:
    """Raises `RowError` for a bad schema, and for one with options that raytrain would not honour."""
    if not isinstance(schema, dict):
        raise RowError(f"a schema should be an object with entities, structures, and so on, not {brief(schema)}")
    return _questions_of(orjson.dumps(schema))


@lru_cache(_CACHED_SCHEMAS)
def _questions_of(stored: bytes) -> list[Question]:
    try:
        schema = checked_schema(orjson.loads(composed(stored.decode())))
    except ValidationError as error:
        first = error.errors()[0]
        raise RowError(": ".join([".".join(["schema", *map(str, first["loc"][:1])]), first["msg"]])) from None
    _only(schema, "structures", "entities", "relations", "classifications")
    entities = _described(schema.get("entities", ()))
    questions = [
        *(_structure(name, given) for name, given in schema.get("structures", {}).items()),
        *([Question("entity", "entities", list(entities), _without_none(entities))] if entities else ()),
        *(
            Question("relation", name, ["head", "tail"], prompt=description or None)
            for name, description in _described(schema.get("relations", ())).items()
        ),
        *map(_classification, schema.get("classifications", ())),
    ]
    names = [checked_name(question.name, "a name in the schema") for question in questions]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise RowError(f"the schema has two tasks named '{repeated[0]}'")
    for question in questions:
        for field in question.fields:
            checked_name(field, f"a field of '{question.name}'")
    return questions


def _structure(name: str, given: dict[str, Any]) -> Question:
    fields = {
        field["name"]: _only(field, "name", "dtype", "choices", "description", *_OF_A_RECORD)
        for field in _only(given, "fields", "mode", "anchor")["fields"]
    }
    stated = {name: {key: field[key] for key in _OF_A_RECORD if key in field} for name, field in fields.items()}
    record = {
        "mode": given.get("mode"),
        "anchor": given.get("anchor"),
        "fields": {name: own for name, own in stated.items() if own},
    }
    return Question(
        "structure",
        name,
        list(fields),
        _without_none({name: field.get("description") or None for name, field in fields.items()}),
        choices=_without_none({name: field.get("choices") for name, field in fields.items()}),
        list_fields=[name for name, field in fields.items() if "dtype" not in field],
        record=record if record["mode"] else None,
    )


def _classification(given: dict[str, Any]) -> Question:
    labels = _described(_only(given, "task", "labels", "multi_label", "prompt", "examples")["labels"])
    return Question(
        "classification",
        given["task"],
        list(labels),
        _without_none(labels),
        prompt=given.get("prompt"),
        examples=list(map(list, given.get("examples", ()))),
        multi_label=given.get("multi_label", False),
    )


def _described(given: Iterable[str]) -> dict[str, str | None]:
    if not isinstance(given, dict):
        return dict.fromkeys(given)
    return {
        name: value if isinstance(value, str) else _only(value, "description").get("description")
        for name, value in given.items()
    }


def _without_none(values: dict[str, _T | None]) -> dict[str, _T]:
    """gliner2 prompts with an empty description too."""
    return {name: value for name, value in values.items() if value is not None}


def _only(options: dict[str, _T], *known: str) -> dict[str, _T]:
    for name in sorted(options.keys() - set(known)):
        hint = "; model.threshold sets one for all" if name.endswith("threshold") else ""
        raise RowError(f"raytrain does not take '{name}' in a schema{hint}")
    return options


def read_input(record: Record, field: str, default: Sequence[Question]) -> Row:
    given = text_to_predict(record, field)
    schema = record.get("schema")
    questions = list(default) if schema is None or _holds_answers(schema) else questions_of(schema)
    if not questions:
        raise RowError("the model does not say what it was trained to find; give --schema, or the row a 'schema'")
    return Row(composed(given), questions, frozenset(), given)


def _holds_answers(schema: object) -> bool:
    """gliner2's training format may keep a row's answers under `schema`."""
    if not isinstance(schema, dict):
        return False
    entities, relations, classifications = (schema.get(key) for key in ("entities", "relations", "classifications"))
    return (
        "json_structures" in schema
        or (isinstance(entities, dict) and any(isinstance(each, list) for each in entities.values()))
        or (isinstance(relations, list) and any(isinstance(each, dict) for each in relations))
        or (isinstance(classifications, list) and any("true_label" in str(each) for each in classifications))
    )
