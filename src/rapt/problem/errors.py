"""Rapt's own exception."""


class UnsupportedError(ValueError):
    """The arguments are well formed, but Rapt cannot run this combination of them."""
