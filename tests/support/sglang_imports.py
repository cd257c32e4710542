"""Lets SGLang import on a machine without a GPU, and without its packages for images, quantisation and serving."""

import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import torch._dynamo

# SGLang imports these at the top of modules that the tests need, and the tests call nothing in them.
UNUSED = {
    *(
        "aiohttp",
        "blake3",
        "compressed_tensors",
        "fastapi",
        "gguf",
        "IPython",
        "jsonschema",
        "openai",
        "partial_json_parser",
        "sentencepiece",
    ),
    *("starlette", "torchvision", "tvm_ffi", "xgrammar", "vllm", "referencing", "uvicorn"),
}
# These two of its own use such packages as they load: to register image processors, and to declare the HTTP API.
UNUSED_MODULES = "sglang.srt.configs.utils", "sglang.srt.entrypoints.openai.protocol"
# It would import its hundreds of models.
MODELS = {"deepseek_v2", "gemma2", "gpt_oss", "llama", "llama4", "llama_eagle", "transformers"}


class _Names(type):
    """Stands for a base class, an annotation or an enum."""

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return name


class _Placeholder(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Names(name, (), {}) if name[0].isupper() else mock.MagicMock()


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        frame = sys._getframe(1)
        while "importlib" in frame.f_code.co_filename:
            frame = frame.f_back
        # Other libraries must go on seeing that they are absent.
        if name.partition(".")[0] in UNUSED and frame.f_globals["__name__"].partition(".")[0] == "sglang":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _Placeholder(spec.name)

    def exec_module(self, module):
        pass


def import_or_skip():
    """Only SGLang's own absence skips the tests: a missing dependency fails them."""
    if "sglang" not in sys.modules and (spec := importlib.util.find_spec("sglang")):
        _prepare(Path(spec.origin).parent)
    pytest.importorskip("sglang")


def _prepare(package):
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
    os.environ |= {"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    torch._dynamo.config.disable = True  # its small operators would each call a C++ compiler
    others = {path.stem for path in (package / "srt/models").glob("*.py")} - MODELS
    os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(others)

    # transformers must have seen that torchvision is absent before there is a placeholder.
    importlib.import_module("transformers.models.auto.processing_auto")
    from transformers import AutoConfig

    sys.modules |= {name: _Placeholder(name) for name in UNUSED_MODULES}
    sys.meta_path.append(_Finder())
    # 0.5.17 registers models that transformers has gained since the release that it pins.
    register = AutoConfig.register
    with mock.patch.object(AutoConfig, "register", lambda name, config, **_: register(name, config, exist_ok=True)):
        importlib.import_module("sglang.srt.configs")
