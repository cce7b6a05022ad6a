"""The job's section `mining`."""

from pydantic import NonNegativeInt

from raytrain.job.section import Section, Share, Text


class Mining(Section):
    negatives: NonNegativeInt | None = None
    """How many hard negatives to find for each row, among `data.corpus` and the split's own passages. By default
    none. A reranker gets 5 if its rows have none, or if there is a `data.corpus`."""
    margin: Share = 0.05
    """A mined passage must be less similar to the query than the row's positive, by this share of that similarity.
    One that comes closer may well answer the query too."""
    model: Text | None = None
    """For reranking, the embedding model that mines, as a hub id or a folder that every node sees. By default,
    `sentence-transformers/all-MiniLM-L6-v2`. The task embedding mines with its own starting model."""
