"""How the files of embedding and reranking are read."""

from raytrain.data.formats.cells import decode_cell
from raytrain.data.formats.table import Numeric, Table
from raytrain.data.formats.text import Fault, Notes, Rows
from raytrain.data.reader import Reader
from raytrain.data.records import Record, as_list
from raytrain.data.tools import require_accepted, verdict_of
from raytrain.tasks.retrieval import names
from raytrain.tasks.sequence.numbers import Column, parse_number

_USUAL = (*names.QUERIES, *names.POSITIVES, *names.DOCUMENTS, *names.NEGATIVES, *names.LABELS)


class QueryReader(Reader):
    has_queries = True

    def text_fields(self) -> list[str]:
        return [*as_list(self.fields.text), *filter(None, [self.fields.query])]

    def other_fields(self) -> list[str]:
        return [spelled for name in _USUAL for spelled in (name, name.capitalize(), name.upper())]

    def optional_fields(self) -> list[str]:
        return [*filter(None, [self.fields.negative]), *{self.fields.label} - {"label"}]

    def table_rows(self, table: Table, notes: Notes) -> Rows:
        """Scores may have a decimal comma, as regression's targets may."""
        column = Column.of_table(table, self._score_field)
        notes.refusals += filter(None, [column.problem(table.grid.path, self.data.decimal)])
        for line, row in table.rows():
            record = row if isinstance(row, Fault) else self.from_cells(row, table)
            if isinstance(row, dict) and isinstance(record, dict):
                cell = row.get(field := self._score_field(row), "")
                if not isinstance(cell, Numeric) and (number := parse_number(cell)):
                    record[field] = number.read(self.data.decimal or column.mark) or cell
            yield line, record

    def _score_field(self, row: dict[str, str]) -> str:
        return names.label_among(row, self.fields.label) or ""

    def from_cells(self, row: dict[str, str], table: Table) -> Record | Fault:
        if isinstance(record := super().from_cells(row, table), Fault):
            return record
        named = self.fields.positive, self.fields.negative, self.fields.document
        cells = {name: decode_cell(cell) for name, cell in row.items() if name in named or names.may_hold_a_list(name)}
        return record | {name: each for name, each in cells.items() if isinstance(each, list)}

    def adapt(self, record: Record) -> Record:
        """`answer` is a usual name for the passage, so it is Prodigy's verdict only beside another passage."""
        if not verdict_of(record) or self._names_answer:
            return record
        fields, others = self.fields, {name: value for name, value in record.items() if name != "answer"}
        if not (fields.positive or fields.document or names.first_called(others, (*names.POSITIVES, *names.DOCUMENTS))):
            return record
        require_accepted(record)
        return others
