"""A layer never reads tokens that it missed in a reserved step, wherever the host can know; and graphs keep working."""

import pickle
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from dsv4_models import TINY, assert_near, assert_unchanged, randomise, snapshot, state_of

from rapt import dsv4
from rapt.dsv4 import serving

CONFIG = dsv4.Config(layer_kinds=["sliding", "csa"], **TINY)


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    return request.param


class Model:
    """Two layers side by side, and two sequences of one text, which both layers have read up to token 20."""

    def __init__(self, place="cpu", max_drafts=2):
        self.layers = [randomise(dsv4.Attention(CONFIG, index)).to(place) for index in range(2)]
        self.text = torch.randn(30, CONFIG.hidden_size).to(place)
        self.cache = dsv4.Cache(CONFIG, max_sequences=2, max_length=30, max_drafts=max_drafts, device=place)
        for tensor in state_of(self.cache):
            tensor.fill_(torch.nan)
        self.a, self.b = self.cache.add(), self.cache.add()
        step = self.cache.step({self.a: 20, self.b: 20})
        for layer in self.layers:
            layer(self.text[:20].repeat(2, 1), step)

    def decode(self, sequence, into, runs=None):
        """One token through `runs`, a dict from a layer's index to what runs it. Each must be right."""
        position = self.cache.length(sequence)
        step = self.cache.step({sequence: 1}, into=into)
        for index, run in (dict(enumerate(self.layers)) if runs is None else runs).items():
            out = run(self.text[position].repeat(step.tokens, 1), step)
            assert_near(out[0], self.layers[index](self.text[None, : position + 1])[0, position])

    def assert_refuses(self, sequence, into, layer):
        before = snapshot(self.cache)
        with pytest.raises(ValueError, match=f"layer {layer} did not run an earlier step of sequence {sequence}"):
            self.cache.step({self.b: 1, sequence: 1}, into=into)
        assert_unchanged(self.cache, before)

    def capture(self, index, step):
        """On a CPU, a replay is a run that neither reads nor keeps the books."""
        layer, x = self.layers[index], self.text.new_zeros((step.tokens, CONFIG.hidden_size))
        layer(x, step)
        if x.is_cuda:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                out = layer(x, step)
        else:
            with mock.patch("rapt.dsv4.step.captures", return_value=True):
                layer(x, step)

        def replay(rows, _):
            if x.is_cuda:
                x.copy_(rows)
                graph.replay()
                return out
            with mock.patch.multiple(step, _check_can_run=lambda _: None, _writing=nullcontext):
                return layer(rows, step)

        return replay


@pytest.mark.parametrize("ran", [(), (0,), (1,)], ids=str)
@pytest.mark.parametrize("following", ["the same", "another reserved", "eager"])
def test_the_step_after_a_missed_one_is_refused_whole(ran, following):
    model = Model()
    step = model.cache.reserve_step(2)
    into = {"the same": step, "another reserved": model.cache.reserve_step(3), "eager": None}[following]
    model.decode(model.a, step, {index: model.layers[index] for index in ran})
    model.assert_refuses(model.a, into, 1 if ran == (0,) else 0)
    model.decode(model.b, into)
    model.assert_refuses(model.a, into, 1 if ran == (0,) else 0)
    model.cache.rollback(model.a, 1)
    for _ in range(4):
        model.decode(model.a, into)


def test_a_refused_step_leaves_the_missed_one_to_be_finished():
    model = Model(max_drafts=0)
    step = model.cache.reserve_step(2)
    model.decode(model.a, step, {0: model.layers[0]})
    model.assert_refuses(model.a, step, 1)
    model.layers[1](model.text[20].repeat(2, 1), step)
    model.decode(model.a, step)


def test_a_layer_that_has_never_run_refuses_by_itself():
    """So the others can serve a cache that has more layers than are used."""
    model = Model()
    model.cache = dsv4.Cache(CONFIG, max_sequences=1, max_length=30)
    sequence, step = model.cache.add(), model.cache.reserve_step(1)
    for _ in range(3):
        model.decode(sequence, step, {0: model.layers[0]})
    before = [tensor.nan_to_num() for tensor in state_of(model.cache)]
    with pytest.raises(ValueError, match="layer 1 did not run an earlier step"):
        model.layers[1](model.text[2:3], step)
    assert all(torch.equal(a.nan_to_num(), b) for a, b in zip(state_of(model.cache), before, strict=True))


def test_compiled_layers_report_their_runs():
    model = Model()
    step, compiled = model.cache.reserve_step(2), [torch.compile(layer, backend="eager") for layer in model.layers]
    for _ in range(2):
        model.decode(model.a, step, dict(enumerate(compiled)))
    model.decode(model.a, step, {0: compiled[0]})
    model.assert_refuses(model.a, step, 1)


def test_a_stored_cache_knows_of_a_missed_reserved_step():
    model = Model()
    model.decode(model.a, model.cache.reserve_step(1), {0: model.layers[0]})
    model.cache = pickle.loads(pickle.dumps(model.cache))
    with pytest.raises(ValueError, match="layer 1 did not run an earlier step"):
        model.decode(model.a, model.cache.reserve_step(1))


@pytest.mark.parametrize("reserved", [False, True])
def test_a_layer_that_failed_between_its_writes_has_missed_the_step(reserved):
    def launch(record, *rest, original=serving.launch):
        if isinstance(record, serving.StateUpdate):
            raise MemoryError
        original(record, *rest)

    model = Model()
    into = model.cache.reserve_step(1) if reserved else None
    with mock.patch.object(serving, "launch", launch), pytest.raises(MemoryError):
        model.decode(model.a, into)
    with pytest.raises(ValueError, match="layer 1 did not run an earlier step"):
        model.decode(model.a, into)


def test_a_reserved_chunk_cannot_be_repeated():
    model = Model()
    step = model.cache.step({model.a: 4}, into=model.cache.reserve_step(1, 4))
    model.layers[1](model.text[20:24], step)
    before = snapshot(model.cache)
    with pytest.raises(ValueError, match="layer 1 has run this step"):
        model.layers[1](model.text[20:24], step)
    assert_unchanged(model.cache, before)


@pytest.mark.parametrize("filled", [False, True], ids=["captured as padding", "captured when filled"])
def test_replays_mix_with_eager_runs_and_other_graphs(place, filled):
    model = Model(place)
    steps = [model.cache.reserve_step(size) for size in (1, 2)]
    graphs = []
    for step in steps:
        if filled:
            model.cache.step({model.a: 1}, into=step)
        graphs.append({index: model.capture(index, step) for index in range(2)})
        if filled:
            for replay in graphs[-1].values():
                replay(model.text[model.cache.length(model.a) - 1].repeat(step.tokens, 1), step)
    for _ in range(2):
        for step, replays in zip(steps, graphs, strict=True):
            model.decode(model.a, step, replays)
        model.decode(model.a, steps[0])
        model.decode(model.a, None)


def test_a_layer_outside_the_graph_is_still_watched(place):
    model = Model(place)
    step = model.cache.reserve_step(2)
    replay = model.capture(0, step)
    model.decode(model.a, step, {0: replay, 1: model.layers[1]})
    model.decode(model.a, step, {0: replay})
    model.assert_refuses(model.a, step, 1)


def test_a_graph_vouches_only_for_the_step_that_it_captured(place):
    model = Model(place)
    captured, other = model.cache.reserve_step(2), model.cache.reserve_step(2)
    for index in range(2):
        model.capture(index, captured)
    model.decode(model.a, other, {})
    model.assert_refuses(model.a, captured, 0)


def test_a_graph_is_not_given_a_sequence_whose_prefill_a_layer_missed(place):
    """The layer itself could not refuse it, as a replay runs no Python."""
    model = Model(place)
    step = model.cache.reserve_step(2)
    replays = {index: model.capture(index, step) for index in range(2)}
    model.decode(model.a, None, {0: model.layers[0]})
    model.assert_refuses(model.a, step, 1)
    model.decode(model.b, step, replays)
    model.cache.rollback(model.a, 1)
    model.decode(model.a, step, replays)
