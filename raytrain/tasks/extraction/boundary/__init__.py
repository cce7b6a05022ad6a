"""The `boundary` architecture of GLiNER2.5, which pairs likely starts and ends, and scores pairs of spans."""
