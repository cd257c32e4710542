"""What each rank checks of a context-parallel transformers model. The judge is eager attention in one process."""

import copy
from itertools import pairwise

import pytest
import tiny_models
import torch
import torch.distributed as dist
from tiny_models import error, padding, positions, tokens
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import rapt
from rapt.distributed import gather_sequence

CHECKS = {}
METHODS = ("ring", "ulysses")


def check(function):
    CHECKS[function.__name__] = function
    return function


def build(kind="llama", implementation="rapt", **changes):
    return tiny_models.build(kind, implementation=implementation, **changes).train()


def switch(model, *args, **kwargs):
    from rapt.integrations.transformers.context_parallel import ContextParallel  # needs transformers

    return ContextParallel(model, *args, **kwargs)


def mean(x, group=None):
    x = x.detach().clone()
    dist.all_reduce(x, group=group)
    return x / dist.get_world_size(group)


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def one_by_one(kind, ids, spans, labels, **changes):
    """The loss, logits and gradients of documents that are each run alone. A span is (row, start, end)."""
    model = build(kind, "eager", **changes)
    logits = torch.cat([model(ids[row, None, start:end], use_cache=False).logits[0] for row, start, end in spans])
    following = functional.pad(labels[:, 1:], (0, 1), value=-100)
    loss = functional.cross_entropy(logits, torch.cat([following[row, start:end] for row, start, end in spans]))
    loss.backward()
    return loss.detach(), logits.detach(), gradients(model)


def assert_trains_alike(kind, ids, spans, arguments, *, group=None, prepare=lambda model: model, **changes):
    labels = torch.full_like(ids, -100)
    for row, start, end in spans:
        labels[row, start + 1 : end] = ids[row, start + 1 : end]
    labels[0, :9] = -100  # a prompt, so that the ranks have different numbers of labels
    loss, logits, expected = one_by_one(kind, ids, spans, labels, **changes)
    for method in METHODS:
        model = build(kind, **changes)
        parallel = switch(model, method, group=group)
        wrapped = prepare(model)
        output = wrapped(ids, labels=labels, **arguments)
        output.loss.backward()
        assert error(mean(output.loss, group), loss) < 1e-5
        whole = gather_sequence(output.logits.detach(), group=group, order=parallel.order)
        whole = whole[0, : ids.numel()].unflatten(0, ids.shape)
        assert error(torch.cat([whole[row, start:end] for row, start, end in spans]), logits) < 5e-5
        assert gradients(model).keys() == expected.keys()
        for name, own in gradients(model).items():
            averaged = own if isinstance(wrapped, DistributedDataParallel) else mean(own, group)
            assert error(averaged, expected[name]) < 2e-4, (kind, method, name)


EDGES = [0, 3, 4, 26, 28, 37]  # of a row's documents; no group's size divides its length
PACKED = tokens(1, 37), [(0, *span) for span in pairwise(EDGES)]
V4 = {"n_routed_experts": 2, "num_experts_per_tok": 2, "q_lora_rank": 8, "o_lora_rank": 8, "o_groups": 1}
POSITIONS = {"position_ids": positions([end - start for start, end in pairwise(EDGES)])}


@check
def whole_rows_under_ddp(device):
    assert_trains_alike("llama", tokens(2, 16), [(0, 0, 16), (1, 0, 16)], {}, prepare=DistributedDataParallel)


@check
def packed_documents(device):
    """With windows, a soft cap, sinks, one KV head, learned positions, and a model that drops its keywords."""
    for kind in ("gemma2", "gpt_oss", "gpt_bigcode", "stablelm"):
        no_dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0) if kind == "gpt_bigcode" else {}
        assert_trains_alike(kind, *PACKED, POSITIONS, **no_dropout)


@check
def offsets_with_checkpointing(device):
    def checkpointed(model):
        model.gradient_checkpointing_enable()
        return model

    offsets = dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], torch.tensor(EDGES))
    assert_trains_alike("qwen3", *PACKED, offsets | {"max_length_q": 22}, prepare=checkpointed)


@check
def padding_in_subgroups(device):
    group, _ = dist.new_subgroups(2)
    mask = padding("xxxxxxxxxxx..", "...xxxxxxxxx.")
    arguments = {"attention_mask": mask, "position_ids": positions([11, 2], [3, 4, 6])}
    assert_trains_alike("llama", tokens(2, 13), [(0, 0, 11), (1, 3, 7), (1, 7, 12)], arguments, group=group)


@check
def other_forms_of_the_call(device):
    model, ids = build(), tokens(1, 11)
    expected, generated = model(ids, labels=ids).loss, model.generate(ids, max_new_tokens=2)
    parallel = switch(model)
    shifted = functional.pad(ids[:, 1:], (0, 1), value=-100)
    for loss in (
        model.forward(ids, labels=ids).loss,
        model(ids, labels=ids, num_items_in_batch=20).loss * 2,
        model(inputs_embeds=model.get_input_embeddings()(ids), shift_labels=shifted, return_dict=False)[0],
        copy.deepcopy(model)(ids, labels=ids).loss,
    ):
        assert error(mean(loss), expected.detach()) < 1e-5
    with pytest.raises(rapt.UnsupportedError, match="keeps no cache"):
        model.generate(ids, max_new_tokens=2)
    parallel.remove()
    assert model.config._attn_implementation == "rapt"
    assert torch.equal(model(ids, labels=ids).loss, expected)
    assert torch.equal(model.generate(ids, max_new_tokens=2), generated)


@check
def settings_of_register_and_of_the_loss(device):
    model, ids = build(), tokens(1, 11)
    skipped = {"labels": ids, "ignore_index": int(ids[0, 3])}
    expected = build(implementation="eager")(ids, **skipped).loss.detach()
    switch(model)
    rapt.integrations.transformers.register(ignore=["sample_ids"])
    assert error(mean(model(ids, sample_ids=[17], **skipped).loss), expected) < 1e-5
    rapt.integrations.transformers.register(invariant=True)
    with pytest.raises(rapt.UnsupportedError, match="invariant=True"):
        model(ids)


@check
def bad_batches_raise_on_every_rank(device):
    model, ids, odd = build(), tokens(1, 6), dist.get_rank() == 1
    switch(model)
    offsets = torch.tensor([0, 7])
    for words, changes in {
        "all ranks must agree": {"input_ids": ids.flip(1)},
        "labels with checksum": {"labels": ids},
        "labels has shape": {"labels": ids[:, 1:]},
        "input_ids is empty": {"input_ids": ids[:0]},
        "either input_ids or": {"input_ids": None},
        "must be 2-D": {"attention_mask": torch.ones(1, 1, 6, 6)},
        "pass position_ids": {"attention_mask": padding("..xxxx")},
        "inside a document": {"attention_mask": padding("xx..xx"), "position_ids": positions([6])},
        "must be from 0 to 6": {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets},
        "must be equal": {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets - 1},
        "token_type_ids was given": {"token_type_ids": ids},
        "logits_to_keep was given": {"logits_to_keep": 1},
    }.items():
        with pytest.raises((ValueError, rapt.UnsupportedError), match=words):
            model(**{"input_ids": ids} | (changes if odd else {}))


@check
def models_that_would_go_wrong_are_refused(device):
    ids = tokens(1, 8)
    dynamic = {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}
    for words, (kind, changes) in {
        "not a decoder-only": ("bert", {}),
        "takes no position_ids": ("bloom", {}),
        "recurrent or convolution": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
        "compresses neighbouring": ("deepseek_v4", V4),
        "by their index": ("llama4_text", {}),
        "needs a causal mask": ("llama4_text", {"attn_temperature_tuning": False}),
        "computes with its mask": ("doge", {}),
        "has dropout 0.1": ("llama", {"attention_dropout": 0.1}),
        "its own highest position": ("llama", dynamic | {"max_position_embeddings": 7}),
        "count its positions from 0": ("xlm-roberta", {"is_decoder": True}),
    }.items():
        model = build(kind, "eager", **changes)
        with pytest.raises((ValueError, rapt.UnsupportedError), match=words):
            switch(model)
            model(ids)

    model = build()
    forward = model.forward
    model.forward = lambda labels=None, **arguments: forward(**arguments)
    switch(model)
    for words, attempt in {
        "a loss of its own": lambda: model(ids, labels=ids),
        "call the whole model": lambda: model.model(ids),
        "output_attentions": lambda: model(ids, output_attentions=True),
        "context-parallel already": lambda: switch(model),
        "method is 'tree'": lambda: switch(model, "tree"),
        "before any wrapper": lambda: switch(torch.nn.Sequential(model)),
        "only its own tokens": lambda: (model.set_attn_implementation("eager"), model(ids)),
    }.items():
        with pytest.raises((TypeError, ValueError, rapt.UnsupportedError), match=words):
            attempt()
