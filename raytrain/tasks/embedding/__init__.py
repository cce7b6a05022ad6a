"""The task `embedding`: a vector for a text, such that a query lies near the passages that answer it."""
