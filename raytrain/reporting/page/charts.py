"""The shape that plotly.js takes a chart in."""

import html
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

BLUE, ORANGE, GREEN, RED, GREY = "#2563eb", "#ea7c1c", "#15935b", "#d1342f", "#9aa3b2"
PALETTE = (BLUE, ORANGE, GREEN, "#8b5cf6", RED, "#0e9fb5")
_MOST_POINTS = 2000

Trace = dict[str, Any]


class Chart(NamedTuple):
    title: str
    traces: list[Trace]
    layout: dict[str, Any]
    note: str = ""


def plotly_script() -> str:
    """Read from its package, which is slow to import."""
    spec = find_spec("plotly")
    assert spec and spec.origin
    return Path(spec.origin).with_name("package_data").joinpath("plotly.min.js").read_text(encoding="utf-8")


def plain(text: Any) -> str:
    """plotly.js obeys some HTML tags, and `%{...}` in hover texts."""
    return html.escape(str(text), quote=False).replace("%", "&#37;")


def axis(title: str = "", *, log: bool = False, **more: Any) -> dict[str, Any]:
    scale = {"type": "log", "dtick": "D2", "tickformat": "~g"} if log else {}
    return {
        "title": {"text": plain(title)},
        "gridcolor": "#eceff4",
        "zeroline": False,
        "automargin": True,
        **scale,
        **more,
    }


def line(name: str, points: Sequence[tuple[Any, Any]], colour: str, **more: Any) -> Trace:
    kept = [*points[: -1 : -(-len(points) // _MOST_POINTS) or 1], *points[-1:]]
    return {
        "type": "scatter",
        "name": plain(name),
        "x": [x for x, _ in kept],
        "y": [y for _, y in kept],
        "mode": "lines+markers" if len(kept) < 16 else "lines",
        "marker": {"size": 5},
        "line": {"color": colour, "width": 2},
        **more,
    }
