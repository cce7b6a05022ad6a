"""Reading a record as a query with its passages."""

import hashlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from raytrain.data.records import as_list, has, value_at
from raytrain.errors import RowError
from raytrain.job import Fields
from raytrain.tasks.fields import Record, brief, composed, fields_of, read_text, unwrapped
from raytrain.tasks.retrieval import names

MINED = "raytrain_mined_negatives"
"""An annotated record has its mined negatives in this field."""
_MOST_PASSAGES = 1000


class Row(NamedTuple):
    query: str | None
    """None in a row that is only a passage, as those of `data.corpus` are."""
    passages: list[str]
    labels: list[float] | None = None
    """One for each passage: 1 for a positive and 0 for a negative, unless the row is `scored`."""
    scored: bool = False
    """Whether the labels are numbers of the file's own."""

    @property
    def positives(self) -> list[str]:
        return [text for text, label in zip(self.passages, self.labels or (), strict=False) if label > 0]


def read_row(record: Record, fields: Fields, *, documents_match: bool) -> Row:
    """With `documents_match`, a `document` that has no label is a positive."""
    if not (asked := fields.query or names.first_called(record, names.QUERIES)) or value_at(record, asked) is None:
        return Row(None, [_lone_passage(record, fields)])
    query = read_text(record, asked, "data.fields.query")
    positive = fields.positive or (not fields.document and names.first_called(record, names.POSITIVES))
    document = fields.document or (not positive and names.first_called(record, names.DOCUMENTS))
    own = [text for name in (positive, document) if name for text in _texts(record, name)]
    wrong = [fields.negative] if fields.negative else names.negatives_among(record)
    negatives = [text for name in wrong for text in _texts(record, name)]
    if len(passages := own + negatives) > _MOST_PASSAGES:
        raise RowError(f"the row has more than {_MOST_PASSAGES:,} passages; spread them over rows with the same query")
    if passages and (labels := _labels(record, fields, len(passages), must_fit=not negatives)):
        return Row(query, passages, labels, scored=True)
    if not (own and (positive or negatives or documents_match)):
        return Row(query, passages)
    negatives += _texts(record, MINED)
    return Row(query, own + negatives, [1.0] * len(own) + [0.0] * len(negatives))


def _lone_passage(record: Record, fields: Fields) -> str:
    if any(value_at(record, name) is not None for name in as_list(fields.text)):
        return read_text(record, fields.text, "data.fields.text")
    name = fields.document or fields.positive or names.first_called(record, (*names.DOCUMENTS, "positive"))
    if name and isinstance(value_at(record, name), str):
        return read_text(record, name, "data.fields.text")
    raise RowError(
        f"the row has no '{fields.query or 'query'}' (it has {fields_of(record) or 'none'}); data.fields.query names "
        "that field, and data.fields.text the passage in a row of data.corpus"
    )


def _texts(record: Record, name: str) -> list[str]:
    """A table fills the cells that a row does not need with nothing."""
    given = value_at(record, name)
    texts: list[Any] = [each for each in (given if isinstance(given, list) else [given]) if each is not None]
    if not all(isinstance(each, str) for each in texts):
        raise RowError(f"'{name}' should be a text or a list of texts, not {brief(given)}")
    return [composed(text) for text in texts if text.strip()]


def _labels(record: Record, fields: Fields, count: int, *, must_fit: bool) -> list[float] | None:
    """A triplet's own `label` is no score of a passage, nor is that of a row whose positive the job names."""
    name = names.label_among(record, fields.label)
    if name and fields.positive and fields.label == "label" and not isinstance(value_at(record, name), list):
        name = None
    if not name and must_fit and has(record, "prediction"):  # A teacher's score, unless it is an embedding.
        name, must_fit = "prediction", False
    if not name or (not (must_fit or name == fields.label != "label") and _size(dict.get(record, name)) != count):
        return None
    if (given := value_at(record, name)) in (None, ""):
        return None
    if _size(given) != count:
        raise RowError(f"'{name}' should have a number for each of the row's {count} passages, not {brief(given)}")
    return [_number(unwrapped(each), name) for each in (given if isinstance(given, list) else [given])]


def _size(value: object) -> int:
    return len(value) if isinstance(value, list) else 1


def _number(given: object, name: str) -> float:
    text = str(given).strip().lower()
    try:
        number = float({"true": 1, "false": 0}.get(text, text))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise RowError(
            f"'{name}' should be a number, such as 1 for a relevant passage and 0 for another: {brief(given)}. "
            "If every row's passage is relevant, name its field in data.fields.positive"
        )
    return number


def keys_of(texts: Sequence[str]) -> list[int]:
    """Returns a number for each text, by which workers tell equal texts without sending them."""
    digests = (hashlib.blake2b(text.strip().encode(errors="surrogatepass"), digest_size=8).digest() for text in texts)
    return [int.from_bytes(digest, signed=True) for digest in digests]
