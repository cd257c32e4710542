"""Choosing how a problem runs. Private."""
