"""How the ranks share a model. A strategy knows no tasks."""
