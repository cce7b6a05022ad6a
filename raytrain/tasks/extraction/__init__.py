"""GLiNER2 schema extraction: entities, structures, relations and classifications."""
