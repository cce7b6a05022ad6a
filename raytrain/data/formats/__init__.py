"""Readers for the files that are not plain JSONL."""
