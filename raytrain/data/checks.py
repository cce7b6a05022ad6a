"""Warnings that labels may not be meant as they were read, and the check that several tasks share."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from raytrain.data.records import spelling
from raytrain.errors import folded

_SCIENTIFIC = re.compile(r"[-+]?[0-9]+(\.[0-9]*)?e[-+][0-9]+")


class DataWarning(NamedTuple):
    text: str
    stops: bool = False
    """If true, a new run does not start until a job key settles the matter."""


class Occurrences(NamedTuple):
    """How often each label, or each sign of trouble, occurs in a split, and the `file:line` of its first row."""

    counts: Counter[str]
    places: dict[str, str]


def similar_labels(labels: Occurrences, training: Collection[str], split: str) -> Iterator[DataWarning]:
    own = {name for name in labels.counts if split == "train" or name not in training}
    alike = defaultdict[str, list[str]](list)
    for name in dict.fromkeys([*training, *labels.counts]):
        alike[_essence(name)].append(name)
    if twins := [names for names in alike.values() if len(names) > 1 and own.intersection(names)]:
        shown = "; ".join(" and ".join(map(repr, names[:3])) for names in twins[:3])
        rarest = min((name for name in twins[0] if name in own), key=labels.counts.__getitem__)
        yield DataWarning(
            f"labels differ only in letter case, spaces, punctuation or the form of a number: {shown}. They count as "
            f"different labels until you spell them alike; {rarest!r} is first at {labels.places[rarest]}"
        )


def _essence(name: str) -> str:
    """Returns what two spellings of a label share. `C`, `C++` and `C#` stay apart, and so do `1` and `-1`."""
    bare = folded(name).strip(" .,;:'\"")
    bare = str(float(bare)) if _SCIENTIFIC.fullmatch(bare) else bare
    return re.sub(r"[\s\u200b\ufeff_]+|(?<=[^\W\d])-(?=[^\W\d])", "", spelling(bare))
