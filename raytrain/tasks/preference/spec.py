"""The record of the task `preference`."""

from raytrain.data.reader import Reader
from raytrain.data.records import CHAT_FIELDS, Record
from raytrain.data.tools import require_accepted
from raytrain.job import Job
from raytrain.tasks.causal_lm.spec import CAUSAL_LM, ChatReader

PROMPTS = ("prompt", "instruction", "question", "query", "input", *CHAT_FIELDS)
"""A row's prompt is in the first of these fields that it has."""


class PreferenceReader(ChatReader):
    needs_answer = True

    def other_fields(self) -> list[str]:
        return [*super().other_fields(), "chosen", "rejected", "question"]

    def adapt(self, record: Record) -> Record:
        if not self._names_answer:
            require_accepted(record)
        return record

    def fields_consumed(self, record: Record) -> set[str]:
        return Reader.fields_consumed(self, record)  # No field stands in for the target here.


def _check_job(job: Job) -> None:
    unused = {"causal_lm.generate": job.causal_lm.generate, "causal_lm.router_loss": job.causal_lm.router_loss}
    if key := next((key for key, value in unused.items() if value), None):
        raise ValueError(f"{key}: it has no effect on the task preference, which only compares the two answers")
    if job.model.warm_start.path:
        raise ValueError("model.warm_start: the reference of DPO is model.name, so training must start from that")


PREFERENCE = CAUSAL_LM._replace(
    name="preference",
    task_class="raytrain.tasks.preference.preference_task:PreferenceTask",
    reader=PreferenceReader,
    answer="preference",
    sections=("causal_lm", "preference"),
    check_job=_check_job,
)
