"""A row's gold and found items, as counts that add up over rows and as a mistake for the report."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from raytrain.tasks.outcome import Counts, Item, Mark, Mistake, Verdict, count_outcomes
from raytrain.tasks.spans.rows import Kind

Value = str | tuple[int, int]
CAUSE = "cause"
"""The errors' causes are counted under this, followed by the kind, the verdict and the cause."""


class Comparison(NamedTuple):
    kind: Kind
    gold: set[Item]
    found: set[Item]
    causes: Sequence[tuple[Verdict, str]] = ()
    """Relations and structures have one for each missed or spurious item."""


def count(comparisons: Iterable[Comparison]) -> Counts:
    counts = Counts()
    for kind, gold, found, causes in comparisons:
        count_outcomes(counts, kind, gold, found)
        for verdict, cause in causes:
            counts[CAUSE, kind, verdict, cause] += 1
        if kind == "classification":
            counts["accuracy", "right" if gold == found else "wrong"] += 1
    return counts


def mistake_in(text: str, comparisons: Sequence[Comparison]) -> Mistake | None:
    """Describes a row's errors for the report. The more items are missed or spurious, the worse."""
    if all(each.gold == each.found for each in comparisons):
        return None
    expected, given, confusions, marks = [], [], [], []
    for kind, gold, found, _ in comparisons:
        missed, spurious = sorted(gold - found, key=repr), sorted(found - gold, key=repr)
        expected += [_spelled(item, text) for item in missed]
        given += [_spelled(item, text) for item in spurious]
        confusions += list(_confusions(missed, spurious))
        if kind in ("entity", "structure"):
            verdicts: dict[Verdict, Iterable[Item]] = {"correct": gold & found, "missed": missed, "spurious": spurious}
            marks += [
                Mark(*place, item[0], verdict)
                for verdict, items in verdicts.items()
                for item in items
                for value in item[1:]
                if (place := _place(value, text))
            ]
    return Mistake(len(expected) + len(given), expected, given, confusions, sorted(marks))


def _confusions(missed: list[Item], spurious: list[Item]) -> Iterator[tuple[str | None, str | None]]:
    """Two labels are confused where they are given to the same values."""
    unpaired: dict[object, list[str]] = {}
    for item in spurious:
        unpaired.setdefault(item[1:], []).append(item[0])
    for item in missed:
        others = unpaired.get(item[1:])
        yield item[0], others.pop() if others else None
    yield from ((None, label) for labels in unpaired.values() for label in labels)


def _spelled(item: Item, text: str) -> str:
    shown = [text[slice(*place)] if (place := _place(value, text)) else str(value) for value in item[1:]]
    return f"{item[0]}: {' → '.join(shown)}" if shown else item[0]


def _place(value: Value, text: str) -> tuple[int, int] | None:
    """A mention without offsets is placed where it first occurs."""
    if not isinstance(value, str):
        return value
    found = re.search(rf"(?<!\w){re.escape(value)}(?!\w)", text, re.IGNORECASE)
    found = found or re.search(re.escape(value), text, re.IGNORECASE)
    return found.span() if found else None
