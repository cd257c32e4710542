"""The `rapt` command."""

from rapt.cli.app import main

__all__ = ["main"]
