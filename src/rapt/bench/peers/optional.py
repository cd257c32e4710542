"""Imports the peers that are not dependencies."""

import importlib
from typing import Any


class NotInstalledError(ModuleNotFoundError):
    """An optional library is absent, which is no fault of any contender's."""


def import_peer(module: str, product: str) -> Any:
    """Raises ImportError, with the product's name, if the module is absent or does not load."""
    try:
        return importlib.import_module(module)
    except Exception as error:  # an extension built for another torch or CUDA can raise anything
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            raise NotInstalledError(f"{product} is not installed: there is no module {module}") from None
        raise ImportError(f"{product} does not load: {type(error).__name__}: {error}") from error
