"""What a task says about reading its files: which fields it takes, how it reads a label, and what it warns of."""

from collections.abc import Collection, Iterator
from typing import ClassVar

from raytrain.data.checks import DataWarning, Occurrences
from raytrain.data.formats.cells import decode_cell
from raytrain.data.formats.table import NoValue, Table
from raytrain.data.formats.text import Fault, Notes, Rows
from raytrain.data.records import LIST_FIELDS, Record, as_list, better_and_worse, flags_of, spelling, value_at, words_of
from raytrain.data.tools import from_label_studio, is_label_studio, plain_answer, require_accepted, verdict_of
from raytrain.errors import NeedsKey, RowError, RowLeftOut
from raytrain.job import Data, Job

_ANSWER_WORDS = {
    "label": {*"label labels gold true target class category answer".split()},
    "target": {*"answer response completion output reply target chosen".split()},
}


class Reader:
    """Turns the rows of a job's files into the records that its task parses. A task's record names its subclass."""

    answer_role: ClassVar[str] = "label"
    """This key of `data.fields` names the field with the answer."""
    needs_answer: ClassVar[bool] = True
    """If false, a row without an answer can be trained on."""
    list_fields: ClassVar[tuple[str, ...]] = ()
    """In a table, a cell of these further columns may hold a list or an object."""
    reads_tokens: ClassVar[bool] = False
    """If true, a file of any name may be CoNLL."""
    has_classes: ClassVar[bool] = False
    """If true, the labels have few values, so that shares can be stratified by them."""
    has_queries: ClassVar[bool] = False
    """If true, rows with one input are a query's passages and no duplicates, and the job may have a `data.corpus`."""
    reads_any_field: ClassVar[bool] = False
    """If true, no field is reported as unread."""

    def __init__(self, job: Job) -> None:
        self.job, self.data, self.fields = job, job.data, job.data.fields
        self.answer_field: str = getattr(self.fields, self.answer_role)
        self._class_columns = (self.data.one_hot and self.data.label_names) or []
        self._grouping = [self.data.group_by] if self.data.group_by else []
        named = {name for _, own in self.fields for name in as_list(own or [])}
        named |= {*self._grouping, *self._class_columns}
        self._names_answer = "answer" in named
        """If the job gives this field a role, it is no verdict of Prodigy's."""
        self.paths = {name for name in named if "." in name}
        """These are the nested fields that the job names."""
        self._texts = {*self.text_fields(), *(self.data.token_columns or ())}
        nested = (path.partition(".")[0] for path in self.paths)
        self._values = {self.fields.label, self.fields.choices, *LIST_FIELDS, *self.list_fields, *nested} - self._texts
        self.columns = named | self._texts | self._values | {*self.other_fields(), "input"}
        """The task may read these columns, so a table's header is found by them."""

    def text_fields(self) -> list[str]:
        """Returns the fields that the task reads as text, even if a cell looks like a list."""
        return [*as_list(self.fields.text), self.fields.text_pair]

    def other_fields(self) -> list[str]:
        """Returns any further fields that the task reads by a name of its own."""
        return []

    def optional_fields(self) -> list[str]:
        """Returns the fields that the job names and a row may lack, so that a misspelt one would fail no row."""
        return []

    def table_rows(self, table: Table, notes: Notes) -> Rows:
        return ((line, row if isinstance(row, Fault) else self.from_cells(row, table)) for line, row in table.rows())

    def from_cells(self, row: dict[str, str], table: Table) -> Record | Fault:
        fields = self.fields
        for name, cell in row.items():
            if isinstance(cell, NoValue) and cell not in self.data.no_label and name in self.columns - {"input"}:
                return table.fault(f"the cell under '{name}' holds {cell}", row.values())
        record: Record = {**row, **{name: decode_cell(row[name]) for name in self._values & row.keys()}}
        for name in {fields.context, fields.question, fields.target} & self._texts:
            if row.get(name) == "":  # A table cannot tell an empty text from none.
                record[name] = None
        if self.data.label_separator and record.get(fields.label, "") is None:
            record[fields.label] = ""
        return record

    def read(self, given: Record, split: str) -> Record:
        """Returns the record for the task to parse. That is `given` itself if nothing changes."""
        record, field = self.adapt(given), self.answer_field
        label = found = value_at(record, field)
        if found is None and any(name in record for name in self._class_columns):
            label = [record.get(name) for name in self._class_columns]
        if self.data.no_label and spelling(label) in map(spelling, self.data.no_label):
            if split != "test":
                raise RowLeftOut(f"its label is '{spelling(label)}', which is in data.no_label")
            return record | {field: None}
        label = None if label is None else self.read_label(label, record)
        return record if label == found and (field in record or found is None) else record | {field: label}

    def adapt(self, record: Record) -> Record:
        """Rewrites a row in another layout, such as a labelling tool's, into one that the task parses."""
        if is_label_studio(record):
            return from_label_studio(record, self.answer_field, self.from_results)
        if not verdict_of(record) or "answer" in self.columns:
            return record
        require_accepted(record)
        return self.from_prodigy(record)

    def from_prodigy(self, record: Record) -> Record:
        field, accepted = self.fields.label, record.get("accept")
        return record | {field: accepted} if record.get(field) is None and accepted is not None else record

    def from_results(self, results: list[Record]) -> Record:
        """Returns the fields that one annotation from Label Studio stands for."""
        return plain_answer(results, self.answer_field)

    def read_label(self, label: object, record: Record) -> object:
        """Returns the label as the job's keys say to read it."""
        return label

    def fields_consumed(self, record: Record) -> set[str]:
        """Returns the fields of a file's row that are read before the task sees it."""
        of_tool = ["data", "annotations"] if is_label_studio(record) else ["answer"] * bool(verdict_of(record))
        return {*self._grouping, *self._class_columns, *of_tool}

    def signs_in(self, record: Record) -> list[str]:
        """Returns what `check_signs` needs to know of one row, as names to be counted."""
        return ["row", *(f"has {name}" for name in self.optional_fields() if value_at(record, name) is not None)]

    def check_signs(self, signs: Occurrences, split: str) -> Iterator[DataWarning]:
        for name in self.optional_fields():
            if split == "train" and signs.counts["row"] and not signs.counts[f"has {name}"]:
                yield DataWarning(f"no row has the field '{name}', which data.fields names", stops=True)

    def check_labels(self, labels: Occurrences, training: Collection[str], split: str) -> Iterator[DataWarning]:
        """Checks the labels that the task found in a split. `training` has those of the training split."""
        yield from ()

    def check_unread(self, unread: Collection[str], unlabelled: int) -> Iterator[DataWarning]:
        """Checks whether a field that is not read holds the answer. Most, such as an id, are harmless."""
        role, answer = self.answer_role, self.answer_field
        if not (pair := better_and_worse(*unread, answer, *as_list(self.fields.text), self.fields.source)):
            yield from self.check_for_answer(unread, unlabelled)
        elif pair[0] in unread and (role == "target" or answer == pair[1]):
            advice = f"set data.fields.{role}={pair[0]}" if answer != role else "remove the row's other answer"
            yield DataWarning(f"'{pair[0]}' seems to hold the better answer, and is not read; to learn it, {advice}")

    def check_for_answer(self, unread: Collection[str], unlabelled: int) -> Iterator[DataWarning]:
        role = self.answer_role
        name = next((name for name in unread if set() < {*words_of(name)} <= _ANSWER_WORDS[role]), None)
        if name and (unlabelled or (not self.needs_answer and self.answer_field == role)):
            yield DataWarning(
                f"'{name}' may hold the answer, and is not read; data.fields.{role} names the answer's field"
            )


class PlainReader(Reader):
    """Hands a user's task each record whole. Only the job's keys for labels are applied."""

    reads_any_field = True

    def adapt(self, record: Record) -> Record:
        return record

    def read_label(self, label: object, record: Record) -> object:
        return read_classes(label, self.data)


def reader_of(job: Job) -> Reader:
    return job.spec.reader(job)


def read_classes(label: object, data: Data) -> object:
    """Applies `data.label_separator`, `data.one_hot` and `data.label_names` to a label."""
    names = data.label_names
    if data.label_separator and isinstance(label, str):
        label = [part.strip() for part in label.split(data.label_separator) if part.strip()]
    if data.one_hot:
        if (flags := flags_of(label)) is None or (names and len(flags) != len(names)):
            size = f"{len(names)} " if names else ""
            raise RowError(f"with data.one_hot, the label should be {size}values of 0 or 1, not {str(label)[:40]}")
        return [names[place] if names else place for place, flag in enumerate(flags) if flag]
    if not names:
        return label
    return [_name_of(each, names) for each in label] if isinstance(label, list) else _name_of(label, names)


def _name_of(label: object, names: list[str]) -> str:
    number = spelling(int(label) if isinstance(label, bool) else label)
    if number.isdecimal() and int(number) < len(names):
        return names[int(number)]
    if number not in names:
        raise NeedsKey(
            f"the label '{number[:40]}' has no name: data.label_names has those of 0 to {len(names) - 1}, "
            "and data.no_label the values that mean none"
        )
    return number
