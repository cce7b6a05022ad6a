"""Users' text, made safe to print."""

import re
from typing import Any

import orjson

_TEXT_SHOWN = 300
_CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """With the characters that a terminal would obey spelled out."""
    return _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], text)


def shortened(value: Any) -> str:
    """As JSON, on one line."""
    text = orjson.dumps(value).decode()
    return text if len(text) <= _TEXT_SHOWN else text[: _TEXT_SHOWN - 3] + "..."
