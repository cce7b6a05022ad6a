"""The record of the task `seq2seq`."""

from typing import get_args

from raytrain.data.reader import Reader
from raytrain.job import Job
from raytrain.tasks.seq2seq.keys import FROM_SCRATCH, CodePreset, Tokenizer
from raytrain.tasks.spec import TaskSpec


class PairReader(Reader):
    answer_role = "target"

    def text_fields(self) -> list[str]:
        return [self.fields.source, self.fields.target]


def _check_job(job: Job) -> None:
    if job.model.name in FROM_SCRATCH and job.train.lora.rank:
        raise ValueError("train.lora: a model from scratch has nothing to adapt")
    if job.model.name not in FROM_SCRATCH and job.seq2seq.tokenizer != Tokenizer():
        raise ValueError("seq2seq.tokenizer: a pretrained model brings its own")
    if job.model.name == "transformer" and job.seq2seq.width % job.seq2seq.heads:
        raise ValueError("seq2seq.width: it must be a multiple of seq2seq.heads")


SEQ2SEQ = TaskSpec(
    "seq2seq",
    "raytrain.tasks.seq2seq.seq2seq_task:Seq2SeqTask",
    PairReader,
    answer="text",
    sections=("seq2seq",),
    model="google-t5/t5-small",
    models_for_cpu=("google-t5/t5-small", "google/flan-t5-small"),
    models_for_gpu=("google/flan-t5-small", "google/flan-t5-base"),
    presets=get_args(CodePreset),
    check_job=_check_job,
)
