"""Which training rows a share takes. Rows with one input, or of one group, are a unit and stay together."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple

from raytrain.data.duplicates import HASH_RANGE
from raytrain.data.reader import Reader
from raytrain.data.trained_rows import TrainedRows

_MOST_BYTES_DEALT = 256 * 2**20
"""Dealing holds every unit in memory. In a larger corpus, chance alone comes close to each label's share."""
_FEW_BYTES = 2**16
"""A corpus of this size has so few rows that chance may leave a share empty."""

Member = tuple[int, Sequence[str], bool]
"""A row is known by the hash of its unit, its labels, and whether the starting model was trained on it."""


class Shares(NamedTuple):
    sizes: Mapping[str, float]
    dealt: Mapping[int, str] | None = None
    """This has the split of each unit that is held out. Without it, a unit's hash alone decides."""
    trained: TrainedRows | None = None
    """The starting model was trained on these rows, so they stay in training."""
    fold: int | None = None
    """If the validation share is one of the folds, this is its number."""

    def split_of(self, unit: int) -> str:
        if self.dealt is not None:
            return self.dealt.get(unit, "train")
        if self.trained and self.trained.holds(unit):
            return "train"
        if not self.fold and unit < self.sizes.get("validation", 0) * HASH_RANGE:
            return "validation"
        if unit >= (1 - self.sizes.get("test", 0)) * HASH_RANGE:
            return "test"
        return "validation" if self.fold and unit % round(1 / self.sizes["validation"]) + 1 == self.fold else "train"


def _is_stratified(reader: Reader) -> bool:
    return reader.has_classes and reader.data.stratify and bool(reader.data.shares)


def needs_dealing(reader: Reader, size: int, trained: TrainedRows | None) -> bool:
    """Tells whether training files of `size` bytes need `deal`, or their hashes alone can decide the shares."""
    if trained and reader.data.group_by:  # A group's hash does not tell whether one of its rows was trained on.
        return True
    most = _MOST_BYTES_DEALT if _is_stratified(reader) or reader.data.group_by else _FEW_BYTES
    return bool(reader.data.shares) and size <= most


def deal(reader: Reader, members: Iterable[Member]) -> Shares:
    """Each label gives its share, in the order of the hashes, and keeps at least one unit for training."""
    rows, counts, labels, trained = Counter[int](), Counter[str](), defaultdict[int, set[str]](set), set[int]()
    for unit, names, was_trained in members:
        rows[unit] += 1
        if was_trained:
            trained.add(unit)
        if _is_stratified(reader):
            counts.update(names)
            labels[unit].update(names)
    strata = defaultdict[str, list[int]](list)
    for unit in sorted(rows, key=lambda unit: (unit not in trained, unit)):  # The last are taken first.
        # A unit with several labels counts for its rarest.
        strata[min(labels.get(unit, ()), key=lambda name: (counts[name], name), default="")].append(unit)
    data = reader.data
    # The test share is taken as it would be without folds, so that it is the same for each and for the final model.
    by_hash = Shares({split: size for split, size in data.shares.items() if split == "test" or not data.fold})
    dealt = {unit: split for unit in rows.keys() - trained if (split := by_hash.split_of(unit)) != "train"}
    chance_will_do = {*dealt.values()} == {*by_hash.sizes} and len(dealt) < len(rows)
    if _is_stratified(reader) or data.group_by or not chance_will_do:
        dealt = _by_label(by_hash.sizes, {name: [*units] for name, units in strata.items()}, rows, trained)
    if data.folds and data.fold:
        owners = Counter(name for unit, names in labels.items() if unit not in dealt for name in names)
        alone = {unit for unit, names in labels.items() if any(owners[name] == 1 for name in names)}
        left = [[unit for unit in strata[name] if unit not in dealt] for name in sorted(strata)]
        dealt |= dict.fromkeys(_folds(data.folds, left, rows, trained | alone)[data.fold - 1], "validation")
    return Shares(data.shares, dealt)


def _by_label(
    sizes: Mapping[str, float], strata: Mapping[str, list[int]], rows: Counter[int], trained: Set[int]
) -> dict[int, str]:
    """Takes each share's units from the ends of `strata`."""
    totals = {name: sum(rows[unit] for unit in units) for name, units in strata.items()}

    def can_give(units: list[int]) -> bool:
        return len(units) > 1 and units[-1] not in trained

    dealt: dict[int, str] = {}
    for split, share in sizes.items():
        owed, taken = 0.0, len(dealt)
        for name in sorted(strata, key=lambda name: (totals[name], name)):
            units = strata[name]
            owed += share * totals[name]  # What rounding leaves is carried to the next label.
            while can_give(units) and owed > rows[units[-1]] / 2:
                owed -= rows[units[-1]]
                dealt[units.pop()] = split
        if len(dealt) == taken and (units := max(filter(can_give, strata.values()), key=len, default=[])):
            dealt[units.pop()] = split
    return dealt


def _folds(count: int, strata: Iterable[list[int]], rows: Counter[int], kept: Set[int]) -> list[list[int]]:
    """Each unit joins the fold with the fewest rows of its label. Those that are `kept` for training join none."""
    folds, sizes = [list[int]() for _ in range(count)], Counter[int]()
    for units in strata:
        own = Counter[int]()
        for unit in sorted((unit for unit in units if unit not in kept), key=lambda unit: -rows[unit]):
            *_, fold = min((own[fold], sizes[fold], fold) for fold in range(count))
            folds[fold].append(unit)
            own[fold] += rows[unit]
            sizes[fold] += rows[unit]
    return folds
