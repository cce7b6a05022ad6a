"""Questions to and from the schema that `gliner2.Schema.from_dict` takes."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import orjson
from pydantic import ValidationError

from raytrain.errors import RowError
from raytrain.tasks.extraction.gliner2_compat import checked_schema
from raytrain.tasks.extraction.parse import checked_name
from raytrain.tasks.extraction.rows import Kind, Question
from raytrain.tasks.fields import brief, composed

_CACHED_SCHEMAS = 256


def portable_schema(questions: Sequence[Question], threshold: float = 0.5) -> dict[str, Any]:
    """The questions as `gliner2.Schema.from_dict` takes them."""

    def of_kind(kind: Kind) -> Iterator[Question]:
        return (question for question in questions if question.kind == kind)

    def described(description: str | None) -> dict[str, str]:
        return {"description": description} if description else {}

    def structure_field(question: Question, name: str) -> dict[str, Any]:
        choices = {"choices": question.choices[name]} if name in question.choices else {}
        return {
            "name": name,
            "dtype": question.dtype(name),
            **choices,
            **described(question.descriptions.get(name)),
        }

    def classification(question: Question) -> dict[str, Any]:
        labels: Any = question.fields
        if question.descriptions:
            labels = {label: question.descriptions.get(label, label) for label in labels}
        given: dict[str, Any] = {"prompt": question.prompt, "examples": question.examples}
        given |= {"cls_threshold": threshold} if threshold != 0.5 else {}
        optional = {key: value for key, value in given.items() if value}
        return {"task": question.name, "labels": labels, "multi_label": question.multi_label, **optional}

    schema = {
        "structures": {
            question.name: {"fields": [structure_field(question, name) for name in question.fields]}
            for question in of_kind("structure")
        },
        "entities": {
            name: described(question.descriptions.get(name))
            for question in of_kind("entity")
            for name in question.fields
        },
        "relations": {question.name: described(question.prompt) for question in of_kind("relation")},
        "classifications": [classification(question) for question in of_kind("classification")],
    }
    return {key: value for key, value in schema.items() if value}


def questions_of(schema: Any) -> list[Question]:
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
        *([Question("entity", "entities", list(entities), _given(entities))] if entities else ()),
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
        field["name"]: _only(field, "name", "dtype", "choices", "description")
        for field in _only(given, "fields")["fields"]
    }
    return Question(
        "structure",
        name,
        list(fields),
        _given({name: field.get("description") or None for name, field in fields.items()}),
        choices=_given({name: field.get("choices") for name, field in fields.items()}),
        list_fields=[name for name, field in fields.items() if "dtype" not in field],
    )


def _classification(given: dict[str, Any]) -> Question:
    labels = _described(_only(given, "task", "labels", "multi_label", "prompt", "examples")["labels"])
    return Question(
        "classification",
        given["task"],
        list(labels),
        _given(labels),
        prompt=given.get("prompt"),
        examples=list(map(list, given.get("examples", ()))),
        multi_label=given.get("multi_label", False),
    )


def _described(given: Any) -> dict[str, str | None]:
    if not isinstance(given, dict):
        return dict.fromkeys(given)
    return {
        name: value if isinstance(value, str) else _only(value, "description").get("description")
        for name, value in given.items()
    }


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value for name, value in values.items() if value is not None
    }  # gliner2 prompts with an empty description too.


def _only(options: dict[str, Any], *known: str) -> dict[str, Any]:
    for name in sorted(options.keys() - set(known)):
        hint = "; model.threshold sets one for all" if name.endswith("threshold") else ""
        raise RowError(f"raytrain does not take '{name}' in a schema{hint}")
    return options
