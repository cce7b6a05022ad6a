"""The job's section `embedding`."""
# ruff: noqa: RUF012 - pydantic copies each default.

from typing import Annotated

from pydantic import PositiveFloat, PositiveInt

from raytrain.job.keys import Trait
from raytrain.job.section import Section


class Embedding(Section):
    query_prompt: str | None = None
    """The text to put before each query, such as `'query: '`. By default, the model's own."""
    document_prompt: str | None = None
    """The text to put before each passage. By default, the model's own."""
    matryoshka: Annotated[list[PositiveInt], Trait.SAME_CORPUS] = []
    """Also train and score the first so many numbers of each vector, as in `[128, 64]`, so that it can be cut short."""
    scale: Annotated[PositiveFloat | None, Trait.SAME_CORPUS] = None
    """The loss multiplies similarities by this. By default 20, or 1 for a model that compares by the dot product."""
