"""The Hopper kernel for sparse attention."""
