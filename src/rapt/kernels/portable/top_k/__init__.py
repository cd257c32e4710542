"""Top-k of long rows."""
