"""Reaches every cache of replays, for tests that change what a call's host code does."""

import gc

import rapt.dsv4  # noqa: F401
from rapt.runtime.replay.replays import Replays

EVERY_CACHE = [own for own in gc.get_objects() if type(own) is Replays]


def forget_replays():
    for replays in EVERY_CACHE:
        replays.forms.clear()
        replays.sized.clear()
