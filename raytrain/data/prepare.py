"""Turning a job's files into a prepared corpus, once for each corpus and tokenizer."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, starmap
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

import orjson

from raytrain.data.cache import CorpusCache, Files, cached_corpus, digest_of
from raytrain.data.checks import DataWarning, Occurrences
from raytrain.data.duplicates import count_duplicates
from raytrain.data.formats.detect import detect
from raytrain.data.formats.jsonl import split_file
from raytrain.data.formats.spool import write_spool
from raytrain.data.formats.text import Notes
from raytrain.data.passes import Part, RowFormat, Scanned, measure, scan, survey
from raytrain.data.reader import Reader, reader_of
from raytrain.data.rejections import Rejections
from raytrain.data.shares import Shares, deal, needs_dealing
from raytrain.data.sources import files_passed_over, split_files, split_sources
from raytrain.data.store import LOST_LABELS, Corpus, Findings, Shard, Split, needs_of, place, source_name
from raytrain.data.trained_rows import TrainedRows, starting_run
from raytrain.errors import RowsDoNotFit, UserError
from raytrain.job import Job, migrate
from raytrain.storage.files import atomic, remove
from raytrain.storage.paths import AnyPath, stamp
from raytrain.storage.run_folder import RunFolder

# Shards decide the order of rows, so their size must not depend on the machine or the cluster.
RANGE_BYTES = 4 * 2**20
_RANGES_IN_PROCESS = 2
"""So many ranges' worth of rows are done sooner than a cluster's tasks can start."""

_T = TypeVar("_T")


class Starmap(Protocol):
    def __call__(self, function: Callable[..., _T], calls: Sequence[tuple[object, ...]], /) -> Iterable[_T]: ...


class _Reading(NamedTuple):
    """One way to read a job's files and to take its shares."""

    reader: Reader
    trained: TrainedRows | None
    """No share may take these rows."""


def prepare(
    job: Job, task: RowFormat, cache: AnyPath, parallel_map: Starmap = starmap, *, reread: bool = False
) -> Corpus:
    """Returns the prepared corpus, from the cache if its files and the task's signature are unchanged.

    A run that has begun keeps its rows and splits. With `reread`, its files are read as they would be for a new run.
    """
    files, run = split_files(job), RunFolder.of(job)
    corpora = CorpusCache(job, task.signature(), files, cache, RANGE_BYTES)
    begun = run.digests() if run.identity.exists() and run.has_work else {}
    start = starting_run(job) if job.data.shares else None
    before = TrainedRows.of(start) if start else None
    # What a begun run has trained on tells how it divided its rows, even if its starting run has changed since.
    readings = _readings(job, [before, None, TrainedRows.of(run) if begun and start else None])

    def entry(reading: _Reading) -> AnyPath:
        return corpora.entry(reading.reader, reading.trained.digest if reading.trained else None)

    def prepared(reading: _Reading) -> Corpus:
        return cached_corpus(entry(reading), _Preparation(task, reading, entry(reading), files, parallel_map).run)

    if reread or not (begun and (corpus := corpora.of_run(map(entry, readings), begun))):
        corpus = _first_with(lambda corpus: corpus.has_digests(begun), prepared, readings if begun else readings[:1])
    if reread or not corpus.has_digests(begun):
        for name, split in corpus.splits.items():
            _refuse(name, split.refusals)
    _name_unread_files(corpus, job, files)
    if start and not before:
        warning = f"{start.path} kept no record of its training rows, so this share may hold some of them"
        for name in job.data.shares:
            corpus.splits[name].findings.doubts.append(warning)
    return corpus


def prepare_for_scoring(
    job: Job,
    task: RowFormat,
    folder: Path,
    labels: object,
    trained: TrainedRows | None = None,
    digest: str | None = None,
) -> Corpus:
    """Prepares all splits but `train`, for a model that was trained with these `labels` and on the `trained` rows.

    If a run knew one of the splits by this `digest`, the files are read in the way that gives that split again.
    """
    files = {split: own for split, own in split_files(job).items() if split != "train"}
    readings = _readings(job, [None, trained])

    def prepared(reading: _Reading) -> Corpus:
        preparation = _Preparation(task, reading, own := folder / str(readings.index(reading)), files, starmap)
        corpus = Corpus(own, preparation.run(labels))
        if reasons := [reason for split in files for reason in preparation.refusals_of(split)]:
            raise UserError("\n".join(dict.fromkeys(reasons)))
        return corpus

    def is_the_runs(corpus: Corpus) -> bool:
        return any(split.digest == digest for split in corpus.splits.values())

    corpus = _first_with(is_the_runs, prepared, readings if digest else readings[:1])
    _name_unread_files(corpus, job, files)
    return corpus


def _readings(job: Job, trained: Iterable[TrainedRows | None]) -> list[_Reading]:
    """Returns the job's own way to read for each of `trained`, and then those that a stored run may have taken."""
    own = [_Reading(reader_of(job), rows) for rows in dict.fromkeys(trained)]
    return own + [_Reading(reader_of(each), None) for each in migrate.earlier_readings(job)]


def _first_with(
    is_wanted: Callable[[Corpus], bool], prepared: Callable[[_Reading], Corpus], readings: Sequence[_Reading]
) -> Corpus:
    """Returns the first corpus that is wanted, or else the outcome of the first reading."""
    outcomes: list[Corpus | UserError] = []
    for reading in readings:
        try:
            outcomes.append(corpus := prepared(reading))
        except UserError as error:
            outcomes.append(error)
        else:
            if is_wanted(corpus):
                return corpus
    if isinstance(outcomes[0], UserError):
        raise outcomes[0]
    return outcomes[0]


def _name_unread_files(corpus: Corpus, job: Job, files: Files) -> None:
    """Adds the unread files to the findings. They are not cached, as they can change while the corpus does not."""
    read = [file for own in files.values() for _, file in own]
    for name, sources in split_sources(job.data).items():
        if name in corpus.splits and name not in job.data.shares:
            corpus.splits[name].findings.unread_files += map(source_name, files_passed_over(sources, read, job))


def _refuse(split: str, reasons: Sequence[str]) -> None:
    if reasons:
        raise UserError("\n".join(f"data.{split}: {reason}" for reason in reasons))


class _Preparation:
    def __init__(
        self, task: RowFormat, reading: _Reading, folder: AnyPath, files: Files, parallel_map: Starmap
    ) -> None:
        self._task = task
        self._reader, self._trained = reading
        self._data = reading.reader.data
        self._folder = folder
        self._files = files
        self._parallel_map = parallel_map
        self._rejections = Rejections(folder, self._data)
        self._notes: dict[str, Notes] = {}

    def refusals_of(self, split: str) -> list[str]:
        return [reason for notes in self._notes_on(split).values() for reason in notes.refusals]

    def _notes_on(self, split: str) -> dict[AnyPath, Notes]:
        """Returns what the readers noted of the split's files. Those of a share are told with the training split."""
        if split in self._data.shares and "train" in self._files:
            return {}
        return {file: self._notes[str(file)] for _, file in self._files[split] if str(file) in self._notes}

    def run(self, training_labels: object = None) -> dict[str, Split]:
        scanned = self._scan()
        warnings = {name: list(self._reader.check_signs(_signs(own), name)) for name, own in scanned.items()}
        for name, own in scanned.items():
            warnings[name] += [DataWarning(text, stops=True) for text in self.refusals_of(name)]
            if any(result.findings.faults for _, result in own):  # A warning explains them, so none is skipped.
                _refuse(name, [each.text for each in warnings[name] if each.stops])
        self._rejections.check({name: sum(shard.rows for shard, _ in own) for name, own in scanned.items()})

        splits: dict[str, Split] = {}
        for name, own in scanned.items():
            splits[name] = self._split(name, own, splits["train"].labels if "train" in splits else training_labels)
        self._measure(splits)
        self._check_measured(splits)
        self._rejections.write()
        for name, split in splits.items():
            found, training = split.findings, splits.get("train", split).findings.labels
            warnings[name] += self._reader.check_labels(Occurrences(found.labels, found.label_places), training, name)
            warnings[name] += self._reader.check_unread(found.unread_fields, found.unlabelled)
            found.doubts = [each.text for each in warnings[name]]
            split.refusals = [each.text for each in warnings[name] if each.stops]
        [splits] = self._parallel_map(count_duplicates, [(self._folder, splits, self._reader.has_queries)])
        return splits

    def _scan(self) -> dict[str, list[tuple[Shard, Scanned]]]:
        spools = self._write_spools()
        parts, shards = list[Part](), list[Shard]()
        for part, shard in self._parts(spools):
            parts.append(part)
            shards.append(shard.model_copy(update={"name": f"{len(shards):06d}"}))
        self._parallel_map = self._map_for(sum(part.lines.stop - part.lines.start for part in parts))
        parts = self._with_shares_dealt(parts)
        calls = [
            (self._task, self._reader, part, self._folder / own.name) for part, own in zip(parts, shards, strict=True)
        ]
        scanned: dict[str, list[tuple[Shard, Scanned]]] = {name: [] for name in self._files}
        lines_before = 0
        for part, shard, result in zip(parts, shards, list(self._parallel_map(scan, calls)), strict=True):
            shard.rows, shard.lines_before = result.rows, lines_before if part.lines.start else 0
            lines_before = shard.lines_before + result.lines
            scanned[part.split].append((shard, result))
            self._rejections.add(part.split, shard, ".rejected", result.findings)
            self._rejections.needs_key |= result.needs_key
        if isinstance(self._folder, Path):  # Elsewhere, another process may still be reading them.
            for spool in spools.values():
                remove(spool)
        return scanned

    def _check_measured(self, splits: Mapping[str, Split]) -> None:
        try:
            self._rejections.check({name: own.findings.rows + own.findings.past_limit for name, own in splits.items()})
            for name, split in splits.items():
                self._require_rows(name, split.shards)
        except UserError as error:
            raise RowsDoNotFit(str(error), needs_of(splits)) from None

    def _with_shares_dealt(self, parts: list[Part]) -> list[Part]:
        # Each share reads the training files too, and in scoring only they do.
        first = next((part.split for part in parts if part.shares), None)
        own = [part._replace(split="train") for part in parts if part.split == first]
        if not needs_dealing(self._reader, sum(part.lines.stop - part.lines.start for part in own), self._trained):
            return parts
        members = self._parallel_map(survey, [(self._task, self._reader, part) for part in own])
        shares = deal(self._reader, chain.from_iterable(members))
        return [part._replace(shares=part.shares and shares) for part in parts]

    def _map_for(self, size: int) -> Starmap:
        return starmap if size <= _RANGES_IN_PROCESS * RANGE_BYTES else self._parallel_map

    def _write_spools(self) -> dict[str, AnyPath]:
        """Copies each file that is not plain JSONL to a spool, and returns the spools by the files' names."""
        paths = {str(path): path for _, path in chain.from_iterable(self._files.values())}
        files = [file for path in paths.values() if (file := detect(path, self._reader)).format != "plain"]
        spools = {str(file.path): self._folder / f"{index}.spool" for index, file in enumerate(files)}
        run = self._map_for(sum(sorted(stamp(file.path).size for file in files)[:-1]))  # One file is one task.
        files = files if run is starmap else [file._replace(path=file.path.absolute()) for file in files]
        calls = [(file, self._reader, spool) for file, spool in zip(files, spools.values(), strict=True)]
        self._notes = dict(zip(spools, run(write_spool, calls), strict=True))
        return spools

    def _parts(self, spools: Mapping[str, AnyPath]) -> Iterator[tuple[Part, Shard]]:
        for split, files in self._files.items():
            sizes = self._data.shares
            is_divided = sizes and split in ("train", *sizes)
            shares = Shares(sizes, trained=self._trained, fold=self._data.fold) if is_divided else None
            for entry, file in files:
                for lines in split_file(spools.get(str(file), file).absolute(), RANGE_BYTES):
                    shard = Shard(name="", rows=0, source=source_name(file), lines_before=0, entry=entry)
                    yield Part(split, lines, str(file) in spools, shares), shard

    def _split(self, name: str, scanned: Sequence[tuple[Shard, Scanned]], training: object) -> Split:
        shards = [shard for shard, _ in scanned]
        kept = _first_rows(shards, self._data.limit if name == "train" else None)
        self._require_rows(name, kept)
        labels = (orjson.loads((self._folder / shard.name).with_suffix(".labels").read_bytes()) for shard in shards)
        findings = Findings(past_limit=sum(shard.rows for shard in shards) - sum(shard.rows for shard in kept))
        for _, result in scanned:
            findings.add(result.findings)
        for file, notes in self._notes_on(name).items():
            findings.unread_fields += notes.unread_columns
            findings.unread_files += [f"the sheet '{title}' of {source_name(file)}" for title in notes.unread_sheets]
        digest = digest_of([result.digest for _, result in scanned])
        return Split(shards=kept, labels=self._task.merge_labels(labels, training), digest=digest, findings=findings)

    def _require_rows(self, split: str, shards: Sequence[Shard]) -> None:
        weighed = split == "train" and self._data.weights
        filled = {shard.entry for shard in shards}
        empty = [str(file) for entry, file in self._files[split] if not shards or (weighed and entry not in filled)]
        if empty and split in self._data.shares:
            cause = "too small to hold a single row"
            if self._trained:
                cause = "empty, since rows that the starting run trained on stay in training; name a file of other rows"
            key = "folds" if split == "validation" and self._data.fold else split
            raise UserError(f"data.{key}: the share is {cause}")
        if empty:
            raise UserError(f"data.{split}: no usable row in {', '.join(empty[:5])}{self._rejections.first_of(split)}")

    def _measure(self, splits: Mapping[str, Split]) -> None:
        owned = [(name, shard) for name, split in splits.items() for shard in split.shards]
        calls = [(self._task, self._folder, shard, splits[name].labels, name) for name, shard in owned]
        for split in splits.values():
            split.shards = []
        with atomic(self._folder / LOST_LABELS) as draft, draft.open("wb") as listed:
            for (name, scanned), (shard, findings) in zip(owned, self._parallel_map(measure, calls), strict=True):
                splits[name].shards += [shard] if shard.rows else []
                splits[name].findings.add(findings)
                self._rejections.add(name, scanned, ".unfit", findings)
                if findings.examples:
                    listed.write((self._folder / shard.name).with_suffix(".losses").read_bytes())


def _signs(scanned: Sequence[tuple[Shard, Scanned]]) -> Occurrences:
    places = {sign: place(shard, line) for shard, own in reversed(scanned) for sign, line in own.first_lines.items()}
    return Occurrences(sum((own.signs for _, own in scanned), Counter()), places)


def _first_rows(shards: Sequence[Shard], limit: int | None) -> list[Shard]:
    remaining = limit or sum(shard.rows for shard in shards)
    kept = []
    for shard in shards:
        if rows := min(shard.rows, remaining):
            kept.append(shard.model_copy(update={"rows": rows}))
            remaining -= rows
    return kept
