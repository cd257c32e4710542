"""The Hopper kernel for small calls."""
