"""One module for each command. Each reads from top to bottom, as the steps of that command."""
