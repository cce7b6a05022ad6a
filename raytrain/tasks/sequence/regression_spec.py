"""The record of the task `regression`, and how it reads and checks its targets."""

import re
from collections.abc import Iterator
from math import isclose

from raytrain.data.checks import DataWarning, Occurrences
from raytrain.data.formats.table import Cells, Numeric, Table
from raytrain.data.formats.text import Fault, Notes, Rows
from raytrain.data.records import Record, as_list, value_at
from raytrain.errors import NeedsKey, RowError
from raytrain.tasks.sequence.class_checks import ALL_MINUS_ONE
from raytrain.tasks.sequence.classification_spec import TextsReader
from raytrain.tasks.sequence.numbers import Column, key_for, parse_number, two_readings
from raytrain.tasks.spec import TaskSpec

_TOTAL = re.compile(r"\s*((grand |sub)?totals?|sum|summe|average|mean):?\s*", re.IGNORECASE)


class NumberReader(TextsReader):
    def table_rows(self, table: Table, notes: Notes) -> Rows:
        field, decimal = self.fields.label, self.data.decimal
        column = Column.of_table(table, lambda row: field)
        notes.refusals += filter(None, [column.problem(table.grid.path, decimal)])
        for line, row in _without_totals(table, field, decimal or column.mark):
            record = row if isinstance(row, Fault) else self.from_cells(row, table)
            if isinstance(row, dict) and isinstance(record, dict) and (label := row.get(field)):
                if isinstance(label, Numeric):
                    record[field] = float(label)
                elif not decimal and (number := parse_number(label)):  # `read_label` applies the key.
                    record[field] = number.read(column.mark) or label.strip()
            yield line, record

    def read_label(self, label: object, record: Record) -> object:
        if not (isinstance(label, str) and (number := parse_number(label))):
            return label  # The task says what is wrong with it, if anything.
        if mark := self.data.decimal:
            if mark not in number.readings:
                raise RowError(f"'{label[:40]}' is not a number with {key_for(mark)}")
            return number.readings[mark]
        if number.readings.get(".") == label.strip() or label.isdecimal():
            return label
        if number.is_ambiguous:
            raise NeedsKey(two_readings(label))
        raise NeedsKey(f"the number '{label[:40]}' is written as text; set {key_for(next(iter(number.readings)))}")

    def signs_in(self, record: Record) -> list[str]:
        text = str(value_at(record, as_list(self.fields.text)[0]))
        is_total = any(_TOTAL.fullmatch(str(each)) for each in ([text] if text.strip() else record.values()))
        is_minus_one = value_at(record, self.fields.label) in (-1, "-1", "-1.0")
        return super().signs_in(record) + ["total"] * is_total + ["minus one"] * is_minus_one

    def check_signs(self, signs: Occurrences, split: str) -> Iterator[DataWarning]:
        counts, places = signs
        if counts["minus one"] == counts["row"] > 1:
            yield DataWarning(ALL_MINUS_ONE)
        if counts["total"]:
            yield DataWarning(f"{places['total']}: the row looks like a spreadsheet's total; if it is one, delete it")
        yield from super().check_signs(signs, split)


def _without_totals(table: Table, field: str, mark: str | None) -> Cells:
    """Leaves out each row that calls itself a total, and has the sum or the mean of the rows above it."""
    whole, part = [0.0, 0], [0.0, 0]  # The sum and the count, of all rows and of those since the last total.
    for line, row in table.rows():
        if not isinstance(row, Fault) and (number := parse_number(cell := row.get(field, ""))):
            value = float(number.read("." if isinstance(cell, Numeric) else mark) or "nan")
            sums = (each for total, count in (whole, part) if count for each in (total, total / count))
            if any(map(_TOTAL.fullmatch, row.values())) and any(isclose(value, each, rel_tol=1e-3) for each in sums):
                yield line, table.fault("the row totals those above it", row.values(), is_left_out=True)
                part = [0.0, 0]
                continue
            whole, part = ([total + value, count + 1] for total, count in (whole, part))
        yield line, row


REGRESSION = TaskSpec(
    "regression",
    "raytrain.tasks.sequence.regression:RegressionTask",
    NumberReader,
    answer="number",
    sections=("regression",),
)
