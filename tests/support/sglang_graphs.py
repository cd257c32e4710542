"""SGLang's own runner of decode graphs, over graphs that replay by running the captured function again."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.model_executor.runner import decode_cuda_graph_runner as module
from sglang_engine import context


class _Graphs:
    supports_shared_read_events = False
    cache_loc_dtype = torch.int64

    def __init__(self, runner):
        self._captured = {}

    def capture_one(self, key, function, **_):
        backend = get_attn_backend()
        self._captured[key] = function, backend, dict(vars(backend))
        function()

    def replay(self, key, step):
        function, backend, state = self._captured[key]
        vars(backend).update(state)  # a graph sees only what is new in its tensors
        with context(backend, step):
            return function()

    def capture_session(self, *_):
        return nullcontext()

    replay_session = capture_profile_context = capture_session

    def prepare_capture_forward(self, model, **_):
        return nullcontext(model.forward)

    def prepare_replay(self, step):
        return False

    def finish_capture_profile(self, *_):
        pass


def decode_graphs(runner):
    stream = nullcontext(SimpleNamespace(stream=None))
    with mock.patch.multiple(module, resolve_decode_backend=_Graphs, graph_capture=lambda **_: stream):
        return module.DecodeCudaGraphRunner(runner)
