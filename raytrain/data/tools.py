"""What the exports of Prodigy and Label Studio have in common, whatever the task."""

from collections.abc import Callable, Iterator

from raytrain.data.records import Record, value_at
from raytrain.errors import RowError, RowLeftOut

_VERDICTS = ("accept", "reject", "ignore")


def verdict_of(record: Record) -> str | None:
    """Returns `accept`, `reject` or `ignore` for a row from Prodigy, and None for any other."""
    answer = record.get("answer")
    return verdict if isinstance(answer, str) and (verdict := answer.strip().lower()) in _VERDICTS else None


def require_accepted(record: Record) -> None:
    if (verdict := verdict_of(record)) not in (None, "accept"):
        raise RowLeftOut(f"its 'answer' is '{verdict}', and only accepted rows are used")


def is_label_studio(record: Record) -> bool:
    return isinstance(record.get("data"), dict) and isinstance(record.get("annotations"), list)


def objects_in(value: object) -> list[Record]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def from_label_studio(record: Record, field: str, read_results: Callable[[list[Record]], Record]) -> Record:
    """Returns the task's data with its annotation, whose results `read_results` turns into fields."""
    data = record["data"]
    if not isinstance(data, dict) or value_at(record, field) is not None:  # The job has its own path to the answer.
        return record
    done = [each for each in objects_in(record["annotations"]) if not each.get("was_cancelled")]
    if not done:
        raise RowLeftOut("it has no annotation, or only cancelled ones")
    trusted = [each for each in done if each.get("ground_truth")] or done
    first, *others = (read_results(objects_in(each.get("result"))) for each in trusted)
    if any(other != first for other in others):
        raise RowError(f"its {len(trusted)} annotations disagree; keep one, or mark one as the ground truth")
    # A label among the task's data is what was imported, and not what was answered.
    return {"data": data} | {name: value for name, value in data.items() if name != field} | first


def values_of(results: list[Record]) -> list[tuple[Record, Record]]:
    return [(each, value) for each in results if isinstance(value := each.get("value"), dict)]


def plain_answer(results: list[Record], field: str) -> Record:
    """Returns the choices, rating, number or text among Label Studio's results, under `field`."""
    values = values_of(results)
    answers = {str(each.get("from_name")): list(_answer(value)) for each, value in values if "start" not in value}
    if field not in answers and len(answers) > 1:
        raise RowError(f"its annotation answers {' and '.join(answers)}; data.fields.label names the one to learn")
    answer = answers.get(field) or next(iter(answers.values()), None)
    if answer is None:
        raise RowLeftOut("its annotation has no answer")
    return {field: answer[0] if len(answer) == 1 else sorted(answer, key=str)}


def _answer(value: Record) -> Iterator[object]:
    for key in ("choices", "rating", "number", "text"):
        if (given := value.get(key)) is not None:
            yield from given if isinstance(given, list) else [given]
            return
    raise RowError(f"its annotation has {', '.join(value)}, where choices, a rating, a number or a text should be")
