"""The model call in progress on this thread. `hooks` describes it, for the masks that are made during it."""

import threading
from typing import Any

from rapt.integrations.transformers.documents import Documents, Record


class ModelCall:
    def __init__(self, config: Any, documents: Documents | None, record: Record | None, crosses: bool) -> None:
        self.config, self.documents, self.record = config, documents, record
        self.crosses = crosses  # it has cross-attention, so only its causal masks are over its own tokens
        self.separated = False  # the documents have reached its attention


CURRENT = threading.local()


def current() -> ModelCall | None:
    return getattr(CURRENT, "call", None)
