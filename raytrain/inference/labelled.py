"""Labelled rows for a trained model: a run's own held-out rows or any others, and the model's mistakes on them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from raytrain.data.prepare import prepare_for_scoring
from raytrain.data.sources import CORPUS, find_files
from raytrain.data.store import Corpus, SplitReader
from raytrain.data.trained_rows import TrainedRows
from raytrain.errors import UserError
from raytrain.inference.predictor import Trained
from raytrain.job.core import has_trait, keys_with
from raytrain.job.keys import Trait, Values, value_at
from raytrain.results import OutputRows
from raytrain.storage.origin import places_of_data
from raytrain.storage.run_folder import RunFolder
from raytrain.tasks.outcome import Mistake, Outcome
from raytrain.training.run import Run

SPLIT = "test"
"""The rows go by this split's name once they are prepared."""


class RowsChanged(UserError):
    """A run's held-out rows cannot be found again."""


class Rows(NamedTuple):
    sources: list[str]
    split: str | None = None
    """If the rows are a run's own, this is their split."""
    shares: Values = MappingProxyType({})
    """If the rows are a share of `sources`, the run divided those by these keys."""
    reading: Values = MappingProxyType({})
    """The run read the rows with these keys, which its export does not store."""
    digest: str | None = None
    """The rows had this digest when the run began."""
    elsewhere: Sequence[list[str]] = ()
    """The run's relative paths may also stand for these files."""
    trained: TrainedRows | None = None
    """The run's model was trained on these rows, so its shares left them out."""


def held_out_rows(run: RunFolder, split: str | None = None) -> Rows | None:
    """By default, the run's test set if it has labels, or else the validation set that selected its model."""
    data, digests = run.read_job().data, run.digests()
    tested = run.read_result()["test"] if run.result.exists() else None
    split = split or ("test" if data.test and (tested is None or "loss" in tested) else "validation")
    own = data.test if split == "test" else data.shares.get(split, data.validation)
    shares: Values = {}
    if isinstance(own, float):
        keys = {**data.shares, "group_by": data.group_by, "stratify": data.stratify}
        keys |= {"validation": None, "folds": data.folds, "fold": data.fold} if data.fold else {}
        own, shares = data.train, {f"data.{key}": value for key, value in keys.items()}
    if not (sources := next(iter(own.values())) if isinstance(own, dict) else own):
        return None
    first, *others = places_of_data(run, sources)
    return Rows(first, split, shares, reading_of(run), digests[split], others, TrainedRows.of(run) if shares else None)


def reading_of(run: RunFolder) -> Values:
    job = run.read_job()
    keys = (key for key in keys_with(Trait.READING) if has_trait(key, Trait.INFERENCE))
    return {key: value_at(job, key) for key in keys if not has_trait(key, Trait.EXPORTED)}


def check_files(rows: Rows, trained: Trained, values: Values) -> None:
    job = trained.task.job.replace({**rows.reading, **values})
    for source in rows.sources:  # Here, so that an error speaks of what the user named.
        find_files(source, f"the run's {rows.split} set" if rows.split else "DATA", job)


def prepared(trained: Trained, rows: Rows, folder: Path, values: Values) -> Run:
    """Prepares the rows for scoring. `values` are the user's keys, which outrank those of the rows."""
    check_files(rows, trained, values)
    splits = rows.shares or {"data.test": rows.sources}
    job = trained.task.job.replace(
        {**trained.search_keys, **rows.reading, **values, "data.train": rows.sources, **splits}
    )
    task = trained.task.for_job(job)
    corpus = prepare_for_scoring(job, task, folder, trained.labels, rows.trained, rows.digest)
    split = corpus.splits[str(rows.split) if rows.shares else "test"]
    searched = {name: each for name, each in corpus.splits.items() if name == CORPUS}
    run = Run(task, Corpus(corpus.folder, {SPLIT: split, **searched}), RunFolder(corpus.folder))
    return replace(run, starting_task=trained.starting_task()) if run.annotator(SPLIT) is task else run


def find_again(trained: Trained, rows: Rows, folder: Path, values: Values) -> tuple[Rows, Run]:
    """Prepares a run's own rows. If its files no longer hold them, the rows that they hold belong to no split."""
    run = prepared(trained, rows, folder / "0", values)
    if rows.digest in (None, run.corpus.splits[SPLIT].digest):
        return rows, run
    for number, sources in enumerate(rows.elsewhere, 1):
        with suppress(UserError):  # They are some other files.
            other = prepared(trained, found := rows._replace(sources=sources), folder / str(number), values)
            if other.corpus.splits[SPLIT].digest == rows.digest:
                return found, other
    if rows.shares:  # Dealt anew, it would have rows that the model was trained on.
        raise RowsChanged(
            f"the run's {rows.split} set was a share of {', '.join(rows.sources)}, whose rows have changed since"
        )
    return rows._replace(split=None, digest=None), run


def describe_change(rows: Rows) -> str:
    return (
        f"the rows of {', '.join(rows.sources)} have changed since it was trained, so they are not its {rows.split} set"
    )


def require_labels(scores: Mapping[str, object], metric: str, rows: Rows) -> None:
    if metric not in scores:
        raise UserError(f"{', '.join(rows.sources)}: no row has a label to score; raytrain predict takes such rows")


def places_of(run: Run, ids: list[int]) -> list[str]:
    return SplitReader(run.corpus, SPLIT).places(np.array(ids, np.int64))


class AllMistakes:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._found: list[tuple[tuple[float, float], dict[str, object]]] = []

    def __len__(self) -> int:
        return len(self._found)

    def see(self, outcomes: Mapping[int, Outcome]) -> None:
        wrong = [(row, each, each.mistake) for row, each in outcomes.items() if each.mistake]
        for place, (_, outcome, mistake) in zip(places_of(self._run, [row for row, _, _ in wrong]), wrong, strict=True):
            expected, found = _items(outcome, mistake)
            row = {"at": place, "input": outcome.input, "expected": expected, "found": found}
            self._found.append(((mistake.confidence or 0, mistake.severity), row | {"confidence": mistake.confidence}))

    def surest_first(self) -> Iterator[OutputRows]:
        yield [row for _, row in sorted(self._found, key=lambda each: each[0], reverse=True)]


def _items(outcome: Outcome, mistake: Mistake) -> list[str]:
    """Returns what was missed and what was spurious. A classifier's labels are bare, so a column can be filtered."""
    sides = [mistake.expected, mistake.found]
    if isinstance(outcome.scores, dict) and mistake.confusions:
        sides = [list(dict.fromkeys(filter(None, side))) for side in zip(*mistake.confusions, strict=True)]
    return ["; ".join(side) for side in sides]
