"""Cases in which the host's work shows: calls whose shapes keep changing, and whole models."""
