"""The record that registers a task. It is read with every job, so no module that it names may import torch."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Literal, NamedTuple

from raytrain.data.reader import Reader
from raytrain.job import Job

Answer = Literal["spans", "class", "number", "choice", "text", "continuation", "vector", "relevance", "preference"]


class TaskSpec(NamedTuple):
    name: str
    task_class: str
    """The class is named as `module:Class`, so that a job imports only its own task's libraries."""
    reader: type[Reader]
    """The reader says which fields the task takes from a file, and checks their labels."""
    answer: Answer | None
    """`init` looks for rows with such answers, and proposes the first task that has them."""
    sections: tuple[str, ...] = ()
    """The task reads these sections of the job, beside those that all tasks share."""
    model: str = "sentence-transformers/all-MiniLM-L6-v2"
    """`init` proposes this model."""
    multilingual_model: str = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
    """`init` proposes this one for texts that are not in Latin letters, unless the task answers in text."""
    models_for_cpu: tuple[str, ...] = (
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/all-MiniLM-L12-v2",
        "distilbert/distilbert-base-uncased",
    )
    models_for_gpu: tuple[str, ...] = (
        "sentence-transformers/all-MiniLM-L6-v2",
        "FacebookAI/roberta-base",
        "answerdotai/ModernBERT-base",
    )
    """`tune` chooses from one of these two lists if the job names no model. The cheapest comes first."""
    presets: tuple[str, ...] = ()
    """The task takes these values of `data.preset`."""
    check_job: Callable[[Job], None] = lambda job: None
    """It raises a `ValueError` that names the key, if the task cannot run the job."""
    idle_keys: Mapping[str, str] = MappingProxyType({})
    """These shared keys have no effect on the task. Each is given with the reason."""

    @property
    def answers_in_text(self) -> bool:
        return self.reader.answer_role == "target"
