"""The kernel of `rapt.merge`."""
