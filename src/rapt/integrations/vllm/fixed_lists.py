"""DeepSeek-V4 takes its attention class from a fixed list, and asks no back end. So its choice is wrapped.

The wrapper changes nothing unless Rapt is selected, and nothing is imported for other models.
"""

import sys
from collections.abc import Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from rapt.problem.errors import UnsupportedError

_V4 = "vllm.models.deepseek_v4.nvidia.model"
_MODULES = (_V4, "vllm.models.deepseek_v41.nvidia.model")
_CHOOSER = "_select_dsv4_attn_cls"


def watch() -> None:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
        for name in sys.modules.keys() & _MODULES:
            _wrap(sys.modules[name])


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name not in _MODULES or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_wrap(module: ModuleType) -> None:
            execute(module)
            _wrap(module)

        loader.exec_module = execute_and_wrap
        return spec


def _wrap(module: ModuleType) -> None:
    if (theirs := getattr(module, _CHOOSER, None)) is None:  # another release
        return

    def choose(vllm_config: Any, *args: Any, **kwargs: Any) -> type:
        backend = vllm_config.attention_config.backend
        if backend is None or backend.name != "CUSTOM" or not backend.get_path().startswith(f"{__package__}."):
            return theirs(vllm_config, *args, **kwargs)
        backend.get_class()  # checks the release
        if module.__name__ != _V4:
            raise UnsupportedError("Rapt's back end does not serve DeepSeek-V4.1; select another")
        from rapt.integrations.vllm.deepseek_v4 import in_place_of

        return in_place_of(theirs(vllm_config, *args, **kwargs))

    setattr(module, _CHOOSER, choose)
