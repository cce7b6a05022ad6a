"""What preparation found, in words: in full for `check`, and its warnings before a run."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from raytrain.data.findings import DUPLICATE, SHARED, TRUNCATED
from raytrain.data.store import LOSSES, REJECTED
from raytrain.storage.paths import AnyPath

_LABELS_SHOWN = 12
_FEW_ROWS_TO_SELECT = 30
_Splits = Mapping[str, Mapping[str, Any]]


def warnings_about(data: _Splits, folder: AnyPath | None = None) -> Iterator[str]:
    """`folder` is where the rows are listed."""
    yield "Rows: " + ", ".join(f"{split['rows']:,} {name}" for name, split in data.items())
    for name, split in data.items():
        if split["rejected"]:
            yield f"Warning: {name}: {split['rejected']:,} rows left out" + (
                f"; see {folder / REJECTED}" if folder else ""
            )
        losses = [f"{count:,} labels {reason}" for reason, count in split["lost_labels"].items()]
        losses += [f"{split['truncated']:,} texts cut short"] if split["truncated"] else []
        losses += [f"{count:,} rows {remark}" for remark, count in split["remarks"].items()]
        if losses:
            advice = f"; see {folder / LOSSES}, or raytrain check for what mends it" if folder else ""
            yield f"Warning: {name}: {', '.join(losses)}{advice}"
        if shared := split["shared_with_train"]:
            yield f"Warning: {name}: {shared:,} inputs are also in train, such as {split['examples'][SHARED][0]}"
    yield from _thin_validation(data)


def _thin_validation(data: _Splits) -> Iterator[str]:
    if "validation" in data and (rows := data["validation"]["rows"]) < _FEW_ROWS_TO_SELECT:
        yield f"Warning: validation has too few rows ({rows}) to tell a better checkpoint from a luckier one"


def describe_check(result: Mapping[str, Any]) -> Iterator[str]:
    for name, split in result["data"].items():
        yield from describe_split(name, split, result["remedies"])
        yield ""
    yield from _thin_validation(result["data"])
    plan = result["plan"]
    yield "plan"
    yield f"  {plan['steps']:,} steps of {plan['batch_size']:,} rows; {plan['steps_per_epoch']:,} in an epoch"
    for corpus in plan["mixture"] or ():
        yield f"  {corpus['source']}: {corpus['drawn']:,} draws from {corpus['rows']:,} rows"
    if plan["waits_for"]:
        yield f"  Warning: this machine or cluster has no room now for {plan['waits_for']}"
    else:
        yield f"  workers: {plan['workers']} on {plan['device'].upper()}; collators for each: {plan['collators']}"
    yield f"  {plan['parameters'] / 1e6:,.1f} M parameters; about {plan['disk_bytes'] / 1e9:,.2f} GB of disk"
    yield from (f"Listed in full in {path}" for path in result["lists"])


def describe_split(name: str, split: Mapping[str, Any], remedies: Mapping[str, str]) -> Iterator[str]:
    def finding(count: int, what: str, reason: str) -> Iterator[str]:
        if count:
            yield f"  {what}" + (f": {remedies[reason]}" if reason in remedies else "")
            yield from ("      " + example.replace("\n", " ") for example in split["examples"].get(reason, ()))

    others = {"rejected": "rejected", "past_limit": "past data.limit", "windowed": "windowed"}
    yield f"{name}: {split['rows']:,} rows" + "".join(f", {split[key]:,} {others[key]}" for key in others if split[key])
    yield "  tokens read: " + ", ".join(f"{percentile} {tokens:,}" for percentile, tokens in split["tokens"].items())
    if labels := split["label_counts"]:
        shown = ", ".join(f"{label} {count:,}" for label, count in islice(labels.items(), _LABELS_SHOWN))
        more = f", and {len(labels) - _LABELS_SHOWN:,} more; the rarest has {min(labels.values()):,}"
        yield f"  labels: {shown}{more if len(labels) > _LABELS_SHOWN else ''}"
    if gold := split["gold_labels"]:
        recall = int(split["best_recall"] * 1000) / 10  # Rounded down, so that 100% means all.
        yield f"  learnable: {split['learnable_labels']:,} of {gold:,} gold labels; recall can reach {recall:g}%"
    for reason, count in split["lost_labels"].items():
        yield from finding(count, f"Warning: {count:,} labels {reason}", reason)
    for remark, count in split["remarks"].items():
        yield from finding(count, f"Warning: {count:,} rows {remark}", remark)
    yield from finding(split["truncated"], f"Warning: {split['truncated']:,} texts cut short", TRUNCATED)
    yield from finding(split["duplicates"], f"duplicates: {split['duplicates']:,} rows repeat an input", DUPLICATE)
    shared = split["shared_with_train"]
    yield from finding(shared, f"Warning: {shared:,} inputs are also in train, which flatters the scores", SHARED)
