"""Reading the fields of a row, with errors that name them."""

import json
from typing import Any, NamedTuple

from raytrain._errors import RowError

Texts = tuple[str, str | None]


class Row(NamedTuple):
    sequences: list[Texts]
    """What the encoder reads: one text or pair, or one pair for each choice."""
    label: Any
    """None in a row that is only to be predicted."""
    shown: Any
    """The input, as it stands beside its prediction."""


def read_text(record: dict[str, Any], field: str, key: str) -> str:
    if field not in record:
        has = ", ".join(map(repr, list(record)[:8])) or "none"
        raise RowError(f"the field '{field}' is missing (the row has {has}); {key} names it")
    if not isinstance(record[field], str):
        raise RowError(f"'{field}' should be text, not {brief(record[field])}")
    return str(record[field])


def read_optional_text(record: dict[str, Any], field: str, key: str) -> str | None:
    return None if record.get(field) is None else read_text(record, field, key)


def brief(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 40 else text[:37] + "..."
