"""What a sweep tries next, and what it concludes. Nothing here knows Ray."""
