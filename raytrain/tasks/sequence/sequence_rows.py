"""A row of classification, regression or multiple choice."""

from typing import Any, NamedTuple

Texts = tuple[str, str | None]


class Row(NamedTuple):
    sequences: list[Texts]
    """What the encoder reads: one text or pair, or one pair for each choice."""
    label: Any
    """None in a row that is only to be predicted."""
    shown: Any
    """The input, as it stands beside its prediction."""
