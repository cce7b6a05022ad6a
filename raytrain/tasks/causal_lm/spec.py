"""The record of the task `causal_lm`."""

from raytrain.data.reader import Reader
from raytrain.data.records import ADDED_TO_INSTRUCTION, CHAT_FIELDS, PROMPT_FIELDS, Record, as_list
from raytrain.tasks.causal_lm.preferences import answer_field, with_chosen
from raytrain.tasks.spec import TaskSpec


class ChatReader(Reader):
    answer_role = "target"
    needs_answer = False
    list_fields = (*CHAT_FIELDS, "tools")

    def text_fields(self) -> list[str]:
        fields, usual = self.fields, (name for pair in PROMPT_FIELDS for name in pair)
        return [*as_list(fields.text), fields.source, fields.target, *usual, *ADDED_TO_INSTRUCTION, "system"]

    def other_fields(self) -> list[str]:
        return ["history", "query", "functions", "kto_tag", "chat_template_kwargs"] * self.job.causal_lm.is_strict

    def adapt(self, record: Record) -> Record:
        return with_chosen(super().adapt(record), self.job)

    def fields_consumed(self, record: Record) -> set[str]:
        return super().fields_consumed(record) | {*filter(None, [answer_field(record, self.job)])}


CAUSAL_LM = TaskSpec(
    "causal_lm",
    "raytrain.tasks.causal_lm.causal_lm_task:CausalLmTask",
    ChatReader,
    answer="continuation",
    sections=("causal_lm",),
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    models_for_cpu=("HuggingFaceTB/SmolLM2-135M-Instruct",),
    models_for_gpu=("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"),
    idle_keys={"train.head_lr": "all of a language model learns at train.encoder_lr"},
)
