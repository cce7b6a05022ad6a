"""Filling the page's template. Jinja escapes all that comes from the user."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from raytrain.reporting.causes import errors_by_cause
from raytrain.reporting.findings import describe_split
from raytrain.reporting.learning import learning_warnings
from raytrain.reporting.page.charts import confidence_charts, plotly_script, run_charts
from raytrain.reporting.page.records import Records
from raytrain.reporting.page.sweep_charts import sweep_charts
from raytrain.reporting.summary import forgetting_warnings
from raytrain.reporting.terminal import describe_start
from raytrain.reporting.trials import (
    describe_spreads,
    edge_warnings,
    format_value,
    is_one_setting,
    searched_keys,
    seed_verdict,
    settings_of,
    sweep_findings,
)
from raytrain.results import Change, Scores, headlines, label_rows, scored_splits
from raytrain.storage.files import write_text, writing_to
from raytrain.storage.run_folder import RunFolder

_MOST_LABELS = 500


class _Piece(NamedTuple):
    text: str
    marks: list[Mapping[str, int]]
    ending: list[Mapping[str, int]]


def write_report(folder: RunFolder) -> None:
    records = Records.read(folder)
    templates = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined)
    templates.filters.update(
        value=format_value,
        pieces=_pieces,
        count="{:,}".format,
        score="{:.4f}".format,
        moment=_moment,
        settings=settings_of,
    )
    scores, findings = _scores(records), records.findings
    labelled = next((split for split in reversed(scores) if scores[split].get("per_label")), None)
    labels = label_rows(scores[labelled]) if labelled else {}
    is_plain = bool(records.result and is_one_setting(records.result))
    page = templates.get_template("report.html").render(
        records=records,
        made=_moment(datetime.now(UTC).timestamp()),
        pace=_pace(records),
        timeline=records.result.get("timeline") if records.result else None,
        scores=scores,
        names=list(dict.fromkeys(name for each in scores.values() for name in headlines(each, records.metric))),
        changes=_changes(records),
        forgetting_warnings=list(forgetting_warnings(_changes(records))),
        learning_warnings=list(learning_warnings(records.result, folder)) if records.result else [],
        start=list(describe_start(records.start)) if records.start else [],
        labelled=labelled,
        labels=sorted(labels.items(), key=lambda each: -each[1]["correct"] - each[1]["missed"])[:_MOST_LABELS],
        label_count=len(labels),
        errors=list(errors_by_cause(scores[labelled])) if labelled else [],
        run_charts=[*run_charts(records), *confidence_charts(scores)],
        sweep_charts=[] if is_plain else list(sweep_charts(records)),
        is_sweep=records.trials is not None and not is_plain,
        keys=searched_keys(records.trials or ()),
        sweep_findings=[*sweep_findings(records.result), *describe_spreads(records.result)] if records.result else [],
        edge_warnings=list(edge_warnings(records.result)) if records.result else [],
        seed_verdict=list(seed_verdict(records.result)) if records.result else [],
        findings=[list(describe_split(name, split, findings["remedies"])) for name, split in findings["data"].items()],
        plotly=plotly_script(),
    )
    with writing_to(folder.path):
        write_text(folder.report, page)


def _scores(records: Records) -> dict[str, Scores]:
    """Returns the scores of each split that has labels, by its title."""
    if result := records.result:
        splits = scored_splits(result)
    else:
        lines = records.curves.validation
        splits = {
            f"Validation at step {line['step']:,}" if line["step"] else "Before training": line["validation"]
            for line in [*(line for line in lines[:1] if not line["step"]), *lines[-1:]]
        }
    return {title: scores for title, scores in splits.items() if "loss" in (scores or ())}


def _changes(records: Records) -> dict[str, Change]:
    """If no result holds the changes, they are taken from the curves, and have no intervals."""
    result, lines = records.result, records.curves.validation
    if result and "validation_changes" in result:
        return result["validation_changes"]
    if not lines or lines[0]["step"] or not lines[-1]["step"]:
        return {}
    before, after = lines[0].get("validation_sets", {}), (result or lines[-1]).get("validation_sets", {})
    shown = {name: headlines(scores, records.metric) for name, scores in before.items()}
    return {
        name: Change(metric=names[0], before=before[name][names[0]], after=after[name][names[0]], interval=None)
        for name, names in shown.items()
        if names
    }


def _pace(records: Records) -> dict[str, object] | None:
    if not (lines := records.curves.training):
        return None
    steps = [after - before for before, after in pairwise([0, *(line["step"] for line in lines)])]
    seconds, rows, waited = (
        sum(count * line[name] for count, line in zip(steps, lines, strict=True))
        for name in ("step_seconds", "rows_per_step", "reader_wait_seconds")
    )
    return {
        "last": lines[-1],
        "time": timedelta(seconds=round(seconds)),
        "rate": rows / seconds,
        "wait": waited / seconds,
    }


def _pieces(text: str, marks: Sequence[Mapping[str, int]]) -> Iterator[_Piece]:
    """The text, cut wherever a mark begins or ends, since marks may overlap."""
    bounds = sorted({0, len(text), *(min(mark[side], len(text)) for mark in marks for side in ("start", "end"))})
    for start, end in pairwise(bounds):
        over = [mark for mark in marks if mark["start"] < end and mark["end"] > start]
        yield _Piece(text[start:end], over, [mark for mark in over if min(mark["end"], len(text)) == end])


def _moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M UTC")
