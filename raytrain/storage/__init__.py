"""Paths, atomic writes, and the folder of a run with its lease."""
