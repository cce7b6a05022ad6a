"""A sweep's decisions: what it tries next, when a trial is judged, and who has won. No Ray and no torch."""
