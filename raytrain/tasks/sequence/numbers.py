"""Numbers as people write them, such as `1.530,50`, `$101,000` and `1 530`."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import NamedTuple

from raytrain.data.formats.table import Numeric, Table
from raytrain.data.formats.text import Fault

_CURRENCY = r"[A-Z]{0,2}[$£¥₹]|[¢-¥\u20a0-\u20bf元円]|[A-Z]{3}|kr\.?|zł|Kč|Ft|Fr\.|Rs\.?"
_WRITTEN = re.compile(
    rf"(?P<sign>[-+]?)\s*(?P<before>{_CURRENCY})?\s*(?P<late_sign>-?)"
    rf"(?P<digits>[0-9.,](?:[0-9.,'\u2019\s]{{0,40}}[0-9])?)(?P<exponent>[eE][-+]?[0-9]{{1,3}})?(?:(?P<no_cents>[.,])-)?"
    rf"\s*(?P<after>{_CURRENCY}|%)?(?P<last_sign>-?)"
)
_DIGITS = {
    mark: re.compile(
        # The groups before the last have two digits in India.
        rf"(?P<whole>[0-9]*|[1-9][0-9]{{0,2}}(?P<gap>[{other}'\u2019\s])(?:[0-9]{{2,3}}(?P=gap))*[0-9]{{3}})"
        rf"(?:[{mark}](?P<fraction>[0-9]+))?"
    )
    for mark, other in (".,", ",.")
}
_WRITTEN_WITH_A_POINT = ("$", "US$", "£", "¥", "₹")
"""Where one of these comes first, a comma parts thousands."""


class Number(NamedTuple):
    readings: dict[str, str]
    """This has the number as Python writes it, by each decimal mark with which the text is a number."""
    unit: str

    @property
    def is_ambiguous(self) -> bool:
        return len(set(self.readings.values())) > 1

    def read(self, mark: str | None) -> str | None:
        """Returns the number as Python writes it, or None if it takes a mark to read it and there is none."""
        return self.readings.get(mark or "") if self.is_ambiguous else next(iter(self.readings.values()))


def parse_number(text: str) -> Number | None:
    text = unicodedata.normalize("NFKC", text).strip().replace("\u2212", "-")
    if text.startswith("(") and text.endswith(")"):  # As accountants write a loss.
        text = f"-{text[1:-1].strip()}"
    if not (parts := _WRITTEN.fullmatch(text)) or (parts["before"] and parts["after"]):
        return None
    if len(sign := parts["sign"] + parts["late_sign"] + parts["last_sign"]) > 1:
        return None
    unit, readings = parts["before"] or parts["after"] or "", {}
    for mark, form in _DIGITS.items():
        if digits := form.fullmatch(parts["digits"]):
            fraction = f".{digits['fraction']}" if digits["fraction"] else ""
            plain = sign + "".join(filter(str.isdecimal, digits["whole"])) + fraction + (parts["exponent"] or "")
            readings[mark] = str(Decimal(plain).scaleb(-2)) if unit == "%" else plain
    if len(readings) > 1 and (evident := _evident_mark(parts)):
        readings = {evident: readings[evident]}
    return Number(readings, unit) if readings else None


def _evident_mark(parts: re.Match[str]) -> str | None:
    if parts["no_cents"]:
        return parts["no_cents"]
    has_comma = "," in parts["digits"]
    if parts["exponent"] and not parts["digits"].isdecimal():
        return "," if has_comma else "."
    return "." if has_comma and parts["before"] in _WRITTEN_WITH_A_POINT else None


class Column(NamedTuple):
    """What the numbers of one column tell of each other."""

    mark: str | None
    """This is the decimal mark, if some numbers show one and none the other."""
    ambiguous: tuple[int, str] | None
    """This is the line and the text of the first number that cannot be read without the mark."""
    units: dict[str, tuple[int, str]]
    """This has the line and the text of the first number with each currency, with `%`, and with neither."""

    @classmethod
    def of(cls, cells: Iterable[tuple[int, str]]) -> "Column":
        marks, ambiguous, units = set[str](), None, dict[str, tuple[int, str]]()
        for line, text in cells:
            if number := parse_number(text):
                marks.update(number.readings if len(number.readings) == 1 else ())
                ambiguous = ambiguous or ((line, text.strip()) if number.is_ambiguous else None)
                units.setdefault(number.unit, (line, text.strip()))
        return cls(marks.pop() if len(marks) == 1 else None, ambiguous, units)

    @classmethod
    def of_table(cls, table: Table, field_in: Callable[[dict[str, str]], str]) -> "Column":
        """Takes a pass of its own, since the one cell that shows the decimal mark may be the last."""
        cells = ((line, row.get(field_in(row), "")) for line, row in table.rows() if not isinstance(row, Fault))
        return cls.of((line, cell) for line, cell in cells if not isinstance(cell, Numeric))

    def problem(self, file: object, decimal: str | None) -> str | None:
        """Returns why the column cannot be read, if it cannot. `decimal` is the job's key."""
        units = [cell for unit, cell in self.units.items() if unit or "%" in self.units]
        if len(units) > 1:
            (line, first), (other_line, other) = units[:2]
            return f"{file}:{other_line}: '{other}' has another unit than '{first}' on line {line}; write all in one"
        if self.ambiguous and not (self.mark or decimal):
            return f"{file}:{self.ambiguous[0]}: {two_readings(self.ambiguous[1])}"
        return None


def two_readings(text: str) -> str:
    number = parse_number(text)
    assert number
    point, comma = (f"{float(number.readings[mark]):g}" for mark in ".,")
    return f"'{text}' can be read in two ways; set {key_for('.')} if it is {point}, or {key_for(',')} if it is {comma}"


def key_for(mark: str) -> str:
    """Returns the key with its mark in quotes, so that the mark is not taken for the sentence's own."""
    return f"data.decimal='{mark}'"
