"""What embedding and reranking share: rows of a query and its passages, their step, and scores of a ranking."""
