"""Causal language models: texts, prompts with completions, and chats."""
