"""Rapt's modules under another package's names, for `import` and for `importlib.metadata`. Nothing goes to disk."""

import importlib
import importlib.metadata
import importlib.util
import os
import re
import sys
from collections.abc import Iterator, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import DistributionFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from rapt.integrations._flash.importers import refresh_importers


class StandIn(DistributionFinder):
    """A distribution whose top-level modules are Rapt's. `modules` maps each of its names to Rapt's name."""

    def __init__(self, distribution: str, version: str, modules: dict[str, str]) -> None:
        self._distribution, self._modules = _Distribution(distribution, version, modules), modules
        self._folders: dict[str, list[str]] = {}  # of installed packages with these names

    def install(self, override: bool) -> bool:
        if self in sys.meta_path:
            return True
        found = {name: spec for name in self._modules if (spec := _spec_of(name)) is not None}
        # FlashAttention-4 is only a folder `cute` in the namespace package `flash_attn`, which has no origin.
        installed = [name for name, spec in found.items() if spec.origin is not None or not _folders_of(spec)]
        if installed and not override:
            return False
        for name in installed:
            if name in sys.modules:
                raise RuntimeError(f"{name} has already been imported; call install(override=True) before that")
        self._folders = {name: _folders_of(spec) for name, spec in found.items()}
        sys.meta_path.insert(0, self)
        for name in self._modules.keys() & sys.modules.keys():
            self._replace_namespace(name)
        refresh_importers(self._distribution.name)
        return True

    def _replace_namespace(self, name: str) -> None:
        namespace, own = sys.modules.pop(name), importlib.import_module(name)
        for child, module in vars(namespace).items() if namespace is not None else ():
            if isinstance(module, ModuleType) and not hasattr(own, child):
                setattr(own, child, module)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        for top, own_top in self._modules.items():
            if name == top or name.startswith(f"{top}."):
                return self._find_under_their_name(name, own_top + name.removeprefix(top))
            # `from flash_attn import cute` asks for Rapt's name of that module.
            if name.startswith(f"{own_top}.") and PathFinder.find_spec(name, path) is None:
                theirs = top + name.removeprefix(own_top)
                return None if self._find_installed(theirs) is None else ModuleSpec(name, _Alias(theirs))
        return None

    def _find_installed(self, name: str) -> ModuleSpec | None:
        top, *rest = name.split(".")
        return PathFinder.find_spec(name, [os.path.join(folder, *rest[:-1]) for folder in self._folders.get(top, ())])

    def _find_under_their_name(self, name: str, own_name: str) -> ModuleSpec | None:
        if (parent := name.rpartition(".")[0]) and sys.modules[parent].__name__ == parent:
            return None  # inside an installed package's module
        own = importlib.util.find_spec(own_name)
        if own is None or own.name != own_name or isinstance(own.loader, _Alias):
            return self._find_installed(name)
        spec = ModuleSpec(name, _Alias(own_name), origin=own.origin)
        spec.submodule_search_locations = own.submodule_search_locations
        return spec

    def find_distributions(
        self, context: DistributionFinder.Context | None = None
    ) -> Iterator[importlib.metadata.Distribution]:
        context = context or DistributionFinder.Context()
        is_named = context.name is None or _normalized(context.name) == _normalized(self._distribution.name)
        if is_named and context.path == sys.path:  # not for a tool that lists another environment
            yield self._distribution


class _Alias(Loader):
    """One module object has both names, so that classes and patches are shared."""

    def __init__(self, real_name: str) -> None:
        self._real_name = real_name

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(self._real_name)


class _Distribution(importlib.metadata.Distribution):
    def __init__(self, name: str, version: str, modules: dict[str, str]) -> None:
        self._files = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nSummary: Rapt's drop-in\n",
            "top_level.txt": "\n".join(modules),
        }

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: Any) -> Path:
        return Path(__file__).parents[1] / path


def _spec_of(name: str) -> ModuleSpec | None:
    try:
        return importlib.util.find_spec(name)
    except ValueError:  # a module that somebody made by hand
        return ModuleSpec(name, None)


def _folders_of(spec: ModuleSpec) -> list[str]:
    return list(spec.submodule_search_locations or ())


def _normalized(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()
