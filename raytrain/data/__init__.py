"""From files to the rows of a step: reading, preparing, storing and planning."""
