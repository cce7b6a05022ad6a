"""What went wrong in a row, for the report."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from raytrain.tasks.extraction.scoring import Comparison
from raytrain.tasks.outcome import Mark, Mistake

_Item = tuple[Any, ...]


def mistake_in(text: str, comparisons: Sequence[Comparison]) -> Mistake | None:
    """The more items are missed or spurious, the worse."""
    if all(each.gold == each.found for each in comparisons):
        return None
    expected, given, confusions, marks = [], [], [], []
    for kind, gold, found in comparisons:
        missed, spurious = sorted(gold - found, key=repr), sorted(found - gold, key=repr)
        expected += [_spelled(item, text) for item in missed]
        given += [_spelled(item, text) for item in spurious]
        confusions += list(_confusions(missed, spurious))
        if kind in ("entity", "structure"):
            verdicts: dict[Any, Any] = {"correct": gold & found, "missed": missed, "spurious": spurious}
            marks += [
                Mark(*place, label, verdict)
                for verdict, items in verdicts.items()
                for label, value in items
                if (place := _place(value, text))
            ]
    return Mistake(len(expected) + len(given), expected, given, confusions, sorted(marks))


def _confusions(missed: list[_Item], spurious: list[_Item]) -> Iterator[tuple[str | None, str | None]]:
    """Two labels are confused where they are given to the same values."""
    unpaired: dict[_Item, list[str]] = {}
    for label, *values in spurious:
        unpaired.setdefault(tuple(values), []).append(label)
    for label, *values in missed:
        others = unpaired.get(tuple(values))
        yield label, others.pop() if others else None
    yield from ((None, label) for labels in unpaired.values() for label in labels)


def _spelled(item: _Item, text: str) -> str:
    label, *values = item
    shown = [text[slice(*place)] if (place := _place(value, text)) else value for value in values]
    return f"{label}: {' → '.join(shown)}" if shown else str(label)


def _place(value: str | tuple[int, int], text: str) -> tuple[int, int] | None:
    """Of a mention without offsets, the first."""
    if not isinstance(value, str):
        return value
    found = re.search(rf"(?<!\w){re.escape(value)}(?!\w)", text, re.IGNORECASE)
    found = found or re.search(re.escape(value), text, re.IGNORECASE)
    return found.span() if found else None
