"""The portable forward kernel."""
