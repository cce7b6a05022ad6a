"""The job: its keys, its YAML file, and how what an earlier release stored is brought up to date."""

from raytrain.job.core import (
    Data,
    Dimension,
    Fields,
    Job,
    Lora,
    Model,
    RateChange,
    Scaling,
    Track,
    Train,
    Tune,
    WarmStart,
)
from raytrain.tasks.causal_lm.keys import CausalLm
from raytrain.tasks.embedding.keys import Embedding
from raytrain.tasks.extraction.keys import Augment, Extraction
from raytrain.tasks.preference.keys import Preference
from raytrain.tasks.retrieval.keys import Mining
from raytrain.tasks.seq2seq.keys import CodeAugment, Seq2Seq, Tokenizer
from raytrain.tasks.sequence.keys import Classification, Regression
from raytrain.tasks.tagging.keys import TokenClassification

__all__ = [
    "Augment",
    "CausalLm",
    "Classification",
    "CodeAugment",
    "Data",
    "Dimension",
    "Embedding",
    "Extraction",
    "Fields",
    "Job",
    "Lora",
    "Mining",
    "Model",
    "Preference",
    "RateChange",
    "Regression",
    "Scaling",
    "Seq2Seq",
    "TokenClassification",
    "Tokenizer",
    "Track",
    "Train",
    "Tune",
    "WarmStart",
]
