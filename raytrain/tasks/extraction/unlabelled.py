"""Rows that are only to be predicted: what each is asked, and offsets into the text as it was given."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import partial
from typing import Any

from raytrain.errors import RowError
from raytrain.tasks.extraction.portable import questions_of
from raytrain.tasks.extraction.row_layouts import TOKENS, text_and_output
from raytrain.tasks.extraction.rows import Question, Row, with_spans_changed
from raytrain.tasks.fields import composed, read_text, unwrapped


def read_input(record: dict[str, Any], field: str, default: Sequence[Question]) -> Row:
    given = _text(record, field)
    if not given.strip():
        raise RowError("the text is empty")
    schema = record.get("schema")
    questions = list(default) if schema is None or _holds_answers(schema) else questions_of(schema)
    if not questions:
        raise RowError("the model does not say what it was trained to find; give --schema, or the row a 'schema'")
    return Row(composed(given), questions, frozenset(), given)


def _text(record: dict[str, Any], field: str) -> str:
    name = "input" if "input" in record and field == "text" else field
    if name not in record and (tokens := next((record[key] for key in TOKENS if key in record), None)):
        return str(text_and_output({"tokens": tokens, "tags": []}, None)[1])
    read_text(record, name, "data.fields.text")
    return str(unwrapped(record[name]))


def _holds_answers(schema: Any) -> bool:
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


def in_given_text(prediction: Any, row: Row) -> Any:
    return prediction if row.given in (None, row.text) else with_spans_changed(prediction, partial(_moved, row.given))


def _moved(given: Any, span: dict[str, Any]) -> dict[str, Any]:
    start, end = (
        bisect_right(range(len(given) + 1), span[side], key=lambda place: len(composed(given[:place]))) - 1
        for side in ("start", "end")
    )
    return span | {"text": given[start:end], "start": start, "end": end}
