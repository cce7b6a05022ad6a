"""Reading the fields of a row, with errors that name them."""

import json
import unicodedata

from raytrain.errors import RowError

Record = dict[str, object]
"""A row as its file has it, not yet checked."""

_MOST_CHARACTERS_PER_TOKEN = 256
_MOST_LABELS = 100_000


def read_text(record: Record, field: str, key: str) -> str:
    if field not in record:
        has = ", ".join(map(repr, list(record)[:8])) or "none"
        raise RowError(f"the field '{field}' is missing (the row has {has}); {key} names it")
    value = record[field]
    text = unwrapped(value)
    if not isinstance(text, str):
        raise RowError(f"'{field}' should be text, not {brief(value)}")
    return composed(text)


def unwrapped(value: object) -> object:
    """A list of one value stands for that value."""
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def composed(text: str) -> str:
    """With each accent joined to its letter, so that two spellings of a text or a label are one."""
    return unicodedata.normalize("NFC", text)


def check_label_count(count: int) -> None:
    if count > _MOST_LABELS:
        raise RowError(f"the row has more than {_MOST_LABELS:,} labels")


def read_optional_text(record: Record, field: str, key: str) -> str | None:
    return None if record.get(field) is None else read_text(record, field, key)


def brief(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 40 else text[:37] + "..."


def clip_text(text: str, tokens: int) -> str:
    """As much of `text` as so many tokens could cover. Tokenizing the rest of a huge text would take gigabytes."""
    return text[: tokens * _MOST_CHARACTERS_PER_TOKEN]
