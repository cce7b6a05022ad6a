"""The task `reranking`: a score for a query and a passage that are read together."""
