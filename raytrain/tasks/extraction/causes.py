"""Why a relation or a structure's value is missed or spurious.

A missed item is looked for among all that was found in its row, and a spurious one among all of the row's gold. It gets
the one cause that comes closest. That takes a few set lookups for each error, and none in a row without such errors.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from raytrain.tasks.outcome import Counts, Item, Verdict
from raytrain.tasks.spans.comparison import CAUSE, Comparison, Value
from raytrain.tasks.spans.rows import Kind

_CAUSES: dict[Kind, tuple[str, ...]] = {
    "relation": ("mention", "pair", "type"),
    "structure": ("value", "instance", "field"),
}
Forms = set[tuple[Value, ...]]
"""An item's mentions by text and by offsets, since each question's gold may use either. A found choice has none."""
Items = dict[Item, Forms]


class Match(NamedTuple):
    """A question's gold and found items. For a structure, they are those of one pair of instances."""

    kind: Kind
    gold: set[Item]
    found: Items


def with_causes(matches: Sequence[Match]) -> Iterator[Comparison]:
    if all(kind not in _CAUSES or gold == found.keys() for kind, gold, found in matches):
        yield from (Comparison(kind, gold, set(found)) for kind, gold, found in matches)
        return
    golds: list[tuple[Kind, Items]] = [(kind, {item: {item[1:]} for item in gold}) for kind, gold, _ in matches]
    all_gold, all_found = _Side(golds), _Side([(kind, found) for kind, _, found in matches])
    for (kind, gold), (_, _, found) in zip(golds, matches, strict=True):
        causes: list[tuple[Verdict, str]] = []
        if kind in _CAUSES:
            causes += [("missed", cause) for cause in all_found.causes(kind, gold, found)]
            causes += [("spurious", cause) for cause in all_gold.causes(kind, found, gold)]
        yield Comparison(kind, set(gold), set(found), causes)


class _Side:
    """All of a row's gold, or all that was found in it."""

    def __init__(self, parts: Sequence[tuple[Kind, Items]]) -> None:
        self._forms = defaultdict[Kind, Forms](set)
        for kind, items in parts:
            self._forms[kind].update(*items.values())
        self._mentions = set(chain(*self._forms["entity"], *self._forms["relation"]))
        self._in_structures = {item for kind, items in parts if kind == "structure" for item in items}

    def causes(self, kind: Kind, others: Items, own: Items) -> list[str]:
        """Gives a cause for each item of the other side that `own`, this side's part of the same match, lacks."""
        return sorted(
            self._of_relation(forms) if kind == "relation" else self._of_value(item, forms, own)
            for item, forms in others.items()
            if item not in own
        )

    def _of_relation(self, forms: Forms) -> str:
        if forms & self._forms["relation"]:
            return "type"
        return "pair" if any(map(self._mentions.issuperset, forms)) else "mention"

    def _of_value(self, item: Item, forms: Forms, instance: Items) -> str:
        if any(forms & each for each in instance.values()):
            return "field"
        if item in self._in_structures:
            return "instance"
        return "field" if forms & self._forms["structure"] else "value"


def error_causes(counts: Counts, kinds: Collection[str]) -> dict[str, dict[str, dict[str, int]]]:
    return {
        kind: {
            verdict: {cause: counts[CAUSE, kind, verdict, cause] for cause in causes}
            for verdict in ("missed", "spurious")
        }
        for kind, causes in _CAUSES.items()
        if kind in kinds
    }
