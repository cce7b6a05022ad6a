"""Text to text: translation, summaries, and names or docstrings for code."""
