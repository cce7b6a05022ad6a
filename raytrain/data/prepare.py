"""Turning a job's files into a prepared corpus, once for each corpus and tokenizer."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice, starmap
from pathlib import Path
from typing import Protocol, TypeVar

import orjson

from raytrain.data.cache import CacheEntry, Files, digest_of, digests_of_run
from raytrain.data.doubts import Doubt, Signs, doubts_about_fields, doubts_about_labels, doubts_about_rows
from raytrain.data.duplicates import count_duplicates
from raytrain.data.formats.jsonl import split_file
from raytrain.data.formats.spool import format_of, write_spool
from raytrain.data.formats.text import Notes
from raytrain.data.passes import Part, RowFormat, Scanned, measure, scan, survey
from raytrain.data.shares import Shares, deal, is_stratified, needs_dealing
from raytrain.data.sources import files_passed_over, split_files, split_sources
from raytrain.data.store import (
    LOST_LABELS,
    NOT_IN_TEXT,
    REJECTED,
    Corpus,
    Findings,
    Shard,
    Split,
    needs_of,
    place,
    source_name,
)
from raytrain.data.trained_rows import TrainedRows, starting_run
from raytrain.errors import RowsDoNotFit, UserError, counted
from raytrain.job import Data, Job
from raytrain.storage.files import atomic, remove, write_json_lines
from raytrain.storage.paths import AnyPath, stamp
from raytrain.storage.run_folder import RunFolder

# Shards decide the order of rows, so their size must not depend on the machine or the cluster.
RANGE_BYTES = 4 * 2**20
_RANGES_IN_PROCESS = 2
"""So many ranges' worth of rows are done sooner than a cluster's tasks can start."""

_T = TypeVar("_T")
_SHOWN = 5


class Starmap(Protocol):
    def __call__(self, function: Callable[..., _T], calls: Sequence[tuple[object, ...]], /) -> Iterable[_T]: ...


def prepare(
    job: Job, task: RowFormat, cache: AnyPath, parallel_map: Starmap = starmap, *, reread: bool = False
) -> Corpus:
    """The prepared corpus, from the cache if its files and the task's signature are unchanged.

    A run that has begun keeps its rows and splits. With `reread`, it does not keep what an earlier release misread.
    """
    files = split_files(job)
    corpus = _cached_or_new(job, task, files, cache, parallel_map, reread=reread)
    _name_unread_files(corpus, job, files)
    if job.data.shares and (run := starting_run(job)) and not TrainedRows.of(run):
        for name in job.data.shares:
            corpus.splits[name].findings.doubts.append(
                f"{run.path} kept no record of its training rows, so this share may hold some of them"
            )
    return corpus


def _cached_or_new(
    job: Job, task: RowFormat, files: Files, cache: AnyPath, parallel_map: Starmap, *, reread: bool
) -> Corpus:
    signature, begun = task.signature(), digests_of_run(job)

    def entry(job: Job, trained: TrainedRows | None) -> CacheEntry:
        return CacheEntry.of(job, signature, files, cache, RANGE_BYTES, trained.digest if trained else None)

    def prepared(job: Job, trained: TrainedRows | None) -> Corpus:
        return entry(job, trained).get(
            lambda folder: _Preparation(job, task, folder, files, parallel_map, trained).run()
        )

    before = TrainedRows.before(job) if job.data.shares else None
    for trained in dict.fromkeys([before, None]) if begun and not reread else ():
        if corpus := entry(job, trained).of_run(job, begun):
            return corpus
    ways = [(job, before)]
    if begun and job.data.shares:  # What a begun run trained on tells how it divided its rows, whatever its start.
        ways += [(job, None)] * bool(before) + [(job, TrainedRows.of(RunFolder.of(job)))] * bool(starting_run(job))
        ways += [(job.replace({"data.stratify": False}), None)] * is_stratified(job)  # As the first release did.
    corpus = _first_with(begun, (partial(prepared, *way) for way in ways))
    if reread or not (begun and corpus.has_digests(begun)):
        for name, split in corpus.splits.items():
            _refuse(name, split.refusals)
    return corpus


def _first_with(digests: Mapping[str, str], ways: Iterator[Callable[[], Corpus]]) -> Corpus:
    """The first corpus that has these digests, or else the outcome of the first way."""
    outcomes: list[Corpus | UserError] = []
    for way in ways:
        try:
            outcomes.append(corpus := way())
        except UserError as error:
            outcomes.append(error)
        else:
            if corpus.has_digests(digests):
                return corpus
    if isinstance(outcomes[0], UserError):
        raise outcomes[0]
    return outcomes[0]


def prepare_for_scoring(
    job: Job, task: RowFormat, folder: Path, labels: object, trained: TrainedRows | None = None
) -> Corpus:
    """All but the training split, for a model that was trained with these `labels`, and on the `trained` rows."""
    files = {split: own for split, own in split_files(job).items() if split != "train"}
    preparation = _Preparation(job, task, folder, files, starmap, trained)
    corpus = Corpus(folder, preparation.run(labels))
    if reasons := [
        reason for split in files for notes in preparation.notes_on(split).values() for reason in notes.refusals
    ]:
        raise UserError("\n".join(dict.fromkeys(reasons)))
    _name_unread_files(corpus, job, files)
    return corpus


def _name_unread_files(corpus: Corpus, job: Job, files: Files) -> None:
    """Each time anew, since such a file can come and go while the corpus stays the same."""
    read = [file for own in files.values() for _, file in own]
    for name, sources in split_sources(job.data).items():
        if name in corpus.splits and name not in job.data.shares:
            corpus.splits[name].findings.unread_files += map(source_name, files_passed_over(sources, read, job))


def _refuse(split: str, reasons: Sequence[str]) -> None:
    if reasons:
        raise UserError("\n".join(f"data.{split}: {reason}" for reason in reasons))


class _Preparation:
    def __init__(
        self,
        job: Job,
        task: RowFormat,
        folder: AnyPath,
        files: Files,
        parallel_map: Starmap,
        trained: TrainedRows | None,
    ) -> None:
        self._trained = trained
        self._job = job
        self._task = task
        self._folder = folder
        self._files = files
        self._parallel_map = parallel_map
        self._rejections = Rejections(folder, job.data)
        self._notes: dict[str, Notes] = {}

    def notes_on(self, split: str) -> dict[AnyPath, Notes]:
        """What the readers noted of its files. Those of a share are told with the training split."""
        if split in self._job.data.shares and "train" in self._files:
            return {}
        return {file: self._notes[str(file)] for _, file in self._files[split] if str(file) in self._notes}

    def run(self, trained: object = None) -> dict[str, Split]:
        spools = self._write_spools()
        parts, shards = list[Part](), list[Shard]()
        for part, shard in self._parts(spools):
            parts.append(part)
            shards.append(shard.model_copy(update={"name": f"{len(shards):06d}"}))
        run = self._map_for(sum(part.lines.stop - part.lines.start for part in parts))
        parts = self._with_shares_dealt(parts, run)
        calls = [(self._task, part, self._folder / shard.name) for part, shard in zip(parts, shards, strict=True)]
        scanned: dict[str, list[tuple[Shard, Scanned]]] = {name: [] for name in self._files}
        lines_before = 0
        for part, shard, result in zip(parts, shards, list(run(scan, calls)), strict=True):
            shard.rows, shard.lines_before = result.rows, lines_before if part.lines.start else 0
            lines_before = shard.lines_before + result.lines
            scanned[part.split].append((shard, result))
            self._rejections.add(part.split, shard, ".rejected", result.rejected, result.faults)
            self._rejections.needs_key |= result.needs_key
        if isinstance(self._folder, Path):  # Elsewhere, another process may still be reading them.
            for spool in spools.values():
                remove(spool)
        doubts = {name: list(doubts_about_rows(_signs(own), self._job, name)) for name, own in scanned.items()}
        for name in scanned:
            for notes in self.notes_on(name).values():
                doubts[name] += [Doubt(text, stops=True) for text in notes.refusals]
        for name, own in scanned.items():  # Such a doubt explains the bad rows, which must then not be skipped.
            if any(result.faults for _, result in own):
                _refuse(name, [doubt.text for doubt in doubts[name] if doubt.stops])
        self._rejections.check({name: sum(shard.rows for shard, _ in own) for name, own in scanned.items()})

        splits: dict[str, Split] = {}
        for name, own in scanned.items():
            splits[name] = self._split(name, own, splits["train"].labels if "train" in splits else trained)
        self._measure(splits, run)
        self._check_measured(splits)
        self._rejections.write()
        for name, split in splits.items():
            training = splits.get("train", split).findings.labels
            doubts[name] += doubts_about_labels(split.findings, training, self._job, name)
            doubts[name] += doubts_about_fields(split.findings, self._job)
            split.findings.doubts = [doubt.text for doubt in doubts[name]]
            split.refusals = [doubt.text for doubt in doubts[name] if doubt.stops]
        count_duplicates(self._folder, splits)
        return splits

    def _check_measured(self, splits: Mapping[str, Split]) -> None:
        try:
            self._rejections.check({name: own.findings.rows + own.findings.past_limit for name, own in splits.items()})
            for name, split in splits.items():
                self._require_rows(name, split.shards)
        except UserError as error:
            raise RowsDoNotFit(str(error), needs_of(splits)) from None

    def _with_shares_dealt(self, parts: list[Part], run: Starmap) -> list[Part]:
        # Each share reads the training files too, and in scoring only they do.
        first = next((part.split for part in parts if part.shares), None)
        own = [part._replace(split="train") for part in parts if part.split == first]
        if not needs_dealing(self._job, sum(part.lines.stop - part.lines.start for part in own), self._trained):
            return parts
        shares = deal(self._job, chain.from_iterable(run(survey, [(self._task, part) for part in own])))
        return [part._replace(shares=part.shares and shares) for part in parts]

    def _map_for(self, size: int) -> Starmap:
        return starmap if size <= _RANGES_IN_PROCESS * RANGE_BYTES else self._parallel_map

    def _write_spools(self) -> dict[str, AnyPath]:
        """By the name of the user's file."""
        files = {str(file): file for _, file in chain.from_iterable(self._files.values())}
        spooled = [file for file in files.values() if format_of(file, self._job) != "plain"]
        spools = {str(file): self._folder / f"{index}.spool" for index, file in enumerate(spooled)}
        sizes = sorted(stamp(file).size for file in spooled)
        run = self._map_for(sum(sizes[:-1]))  # One file is one task, however large.
        calls = [(file.absolute() if run is not starmap else file, self._job, spools[str(file)]) for file in spooled]
        self._notes = dict(zip(spools, run(write_spool, calls), strict=True))
        return spools

    def _parts(self, spools: Mapping[str, AnyPath]) -> Iterator[tuple[Part, Shard]]:
        for split, files in self._files.items():
            shares = (
                Shares(sizes, trained=self._trained)
                if (sizes := self._job.data.shares) and split in ("train", *sizes)
                else None
            )
            for entry, file in files:
                for lines in split_file(spools.get(str(file), file).absolute(), RANGE_BYTES):
                    shard = Shard(name="", rows=0, source=source_name(file), lines_before=0, entry=entry)
                    yield Part(split, lines, str(file) in spools, shares), shard

    def _split(self, name: str, scanned: Sequence[tuple[Shard, Scanned]], training: object) -> Split:
        shards = [shard for shard, _ in scanned]
        kept = _first_rows(shards, self._job.data.limit if name == "train" else None)
        self._require_rows(name, kept)
        labels = (orjson.loads((self._folder / shard.name).with_suffix(".labels").read_bytes()) for shard in shards)
        notes = self.notes_on(name)
        unread = [*(result.unread_fields for _, result in scanned), *(own.unread_columns for own in notes.values())]
        return Split(
            shards=kept,
            labels=self._task.merge_labels(labels, training),
            digest=digest_of([result.digest for _, result in scanned]),
            findings=Findings(
                rejected=sum(result.rejected for _, result in scanned),
                lost_labels=+Counter({NOT_IN_TEXT: sum(result.not_in_text for _, result in scanned)}),
                left_out=sum((result.left_out for _, result in scanned), Counter()),
                past_limit=sum(shard.rows for shard in shards) - sum(shard.rows for shard in kept),
                unread_fields=sum(unread, Counter()),
                unread_files=[
                    f"the sheet '{title}' of {source_name(file)}"
                    for file, own in notes.items()
                    for title in own.unread_sheets
                ],
            ),
        )

    def _require_rows(self, split: str, shards: Sequence[Shard]) -> None:
        weighed = split == "train" and self._job.data.weights
        filled = {shard.entry for shard in shards}
        empty = [str(file) for entry, file in self._files[split] if not shards or (weighed and entry not in filled)]
        if empty and split in self._job.data.shares:
            cause = "too small to hold a single row"
            if self._trained:
                cause = "empty, since rows that the starting run trained on stay in training; name a file of other rows"
            raise UserError(f"data.{split}: the share is {cause}")
        if empty:
            raise UserError(f"data.{split}: no usable row in {', '.join(empty[:5])}{self._rejections.first_of(split)}")

    def _measure(self, splits: Mapping[str, Split], run: Starmap) -> None:
        owned = [(name, shard) for name, split in splits.items() for shard in split.shards]
        calls = [(self._task, self._folder, shard, splits[name].labels, name == "train") for name, shard in owned]
        for split in splits.values():
            split.shards = []
        with atomic(self._folder / LOST_LABELS) as draft, draft.open("wb") as listed:
            for (name, scanned), (shard, findings) in zip(owned, run(measure, calls), strict=True):
                splits[name].shards += [shard] if shard.rows else []
                splits[name].findings.add(findings)
                self._rejections.add(name, scanned, ".unfit", findings.rejected, findings.faults)
                if findings.examples:
                    listed.write((self._folder / shard.name).with_suffix(".losses").read_bytes())


def _signs(scanned: Sequence[tuple[Shard, Scanned]]) -> Signs:
    places = {sign: place(shard, line) for shard, own in reversed(scanned) for sign, line in own.first_lines.items()}
    return Signs(sum((own.signs for _, own in scanned), Counter()), places)


def _first_rows(shards: Sequence[Shard], limit: int | None) -> list[Shard]:
    remaining = limit or sum(shard.rows for shard in shards)
    kept = []
    for shard in shards:
        if rows := min(shard.rows, remaining):
            kept.append(shard.model_copy(update={"rows": rows}))
            remaining -= rows
    return kept


class Rejections:
    def __init__(self, folder: AnyPath, data: Data) -> None:
        self._folder = folder
        self._data = data
        self._lists: list[tuple[str, Shard, str]] = []
        self._faults = Counter[str]()
        self.needs_key = False

    def add(self, split: str, shard: Shard, suffix: str, rejected: int, faults: int) -> None:
        """A pass has listed so many rows beside the shard."""
        self._lists += [(split, shard, suffix)] if rejected else []
        self._faults[split] += faults

    def check(self, good_rows: Mapping[str, int]) -> None:
        if self.needs_key and (self._data.on_error == "fail" or not any(good_rows.values())):
            raise self._error(None, "Set that key, or fix the rows.")
        if self._faults.total() and not any(good_rows.values()):
            raise self._error(
                None, "No row could be read: check the task and data.fields, which raytrain init can guess."
            )
        if self._faults.total() and self._data.on_error == "fail":
            raise self._error(None, "Fix them, or leave them out with data.on_error=skip.")
        for split, faults in (+self._faults).items():
            held_out = sum(good_rows[name] for name in self._data.shares) if split == "train" else 0
            if (share := faults / (faults + good_rows[split] + held_out)) > self._data.max_rejected:
                limit = f"data.max_rejected={self._data.max_rejected:g}"
                raise self._error(split, f"That is {share:.1%} of data.{split}, which is more than {limit} allows.")

    def first_of(self, split: str) -> str:
        """A clause for an error."""
        first = next(self._read(split), None)
        return f"; the first bad one is {first['at']}: {first['reason']}" if first else ""

    def write(self) -> None:
        write_json_lines(self._folder / REJECTED, self._read(None))

    def _read(self, only: str | None) -> Iterator[dict[str, object]]:
        for split, shard, suffix in self._lists:
            if only in (None, split):
                for bad in map(orjson.loads, (self._folder / shard.name).with_suffix(suffix).read_bytes().splitlines()):
                    yield {"at": place(shard, bad.pop("line")), **bad}

    def _error(self, split: str | None, advice: str) -> UserError:
        total = self._faults[split] if split else self._faults.total()
        faults = (f"\n  {bad['at']}: {bad['reason']}" for bad in self._read(split) if bad["fault"])
        more = f"\n  ... and {total - _SHOWN:,} more" if total > _SHOWN else ""
        return UserError(f"{counted(total, 'bad row')}:{''.join(islice(faults, _SHOWN))}{more}\n{advice}")
