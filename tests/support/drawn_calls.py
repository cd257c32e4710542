"""Draws attention calls for the property tests.

A `Form` holds all that a kernel is compiled for. A `Case` adds what may vary without another compilation: lengths,
strides, the band's bounds, the scale, how peaked the scores are, page tables and the way to the call.
"""

import math
from typing import NamedTuple

import calls
import mods
import torch
from calls import SERVING, Geometry
from hypothesis import strategies as st
from properties import numbers

import rapt

PAGED = ("paged", "decode")
DENSE = ("dense", "padded")
STORAGES = ("varlen", "paged", "padded", "gaps", "decode", "dense")
EVERYWHERE = ("window", "softcap", "sinks", "alibi", "int64", "misaligned", "scale<=0", "score_mod", "mask_mod")
FP8_CACHES = ("fp8", "fp8-by-head", "e5m2")
OF_PAGED_CALLS = (*FP8_CACHES, "tree", "latent", "q_rope", "causal-flags", "forked")
OF_TRAINING = ("dropout", "deterministic", "max-logits")
OF_DENSE_CALLS = ("bias", "mask", "block_mask")
NOT_ON_HOPPER = {"bias", "misaligned", "scale<=0", "any-strides"}
BF16 = torch.bfloat16


class Form(NamedTuple):
    storage: str
    geometry: Geometry
    features: str = ""
    page_size: int = 16
    functions: int = 0  # the seed of their code, and of a block mask's kind

    def __str__(self):
        return "-".join([self.storage, str(self.geometry.dim), *self.features.split()])

    def has(self, *features):
        return any(feature in self.features.split() for feature in features)

    @property
    def suits_hopper(self):
        _, _, dim, v_dim, dtype = self.geometry
        step = 16 if self.has(*FP8_CACHES) else 8
        shaped = dim % step == (v_dim or 0) % step == 0
        return shaped and dtype != torch.float32 and not self.has(*NOT_ON_HOPPER)


# Between them these have every storage, feature, dtype and kind of head dim, for each kernel family that takes it.
FORMS = [
    Form("dense", SERVING),
    Form("dense", Geometry(3, 1, 256), "window deterministic"),
    Form("padded", calls.DEFAULT, "softcap sinks dropout"),
    Form("varlen", Geometry(4, 4, 128), "window int64 dropout deterministic"),
    Form("gaps", Geometry(10, 2, 64, dtype=BF16), "sinks"),
    Form("paged", SERVING),
    Form("paged", Geometry(7, 1), "window softcap sinks int64", 48),
    Form("paged", Geometry(2, 2, 256, dtype=BF16), "tree", 128),
    Form("paged", calls.DEFAULT, "invariant window"),
    Form("decode", Geometry(6, 2, 128), "sinks", 32),
    Form("gaps", Geometry(3, 1, 176, 104, BF16), "softcap"),
    Form("decode", Geometry(2, 1, 512), "window"),
    Form("dense", Geometry(2, 1, 80), "bias misaligned"),
    Form("padded", Geometry(4, 2, 32, dtype=BF16), "mask bias alibi window softcap"),
    Form("varlen", Geometry(2, 2, 192, 128, BF16), "alibi scale<=0"),
    Form("gaps", Geometry(2, 1, 16, dtype=torch.float32), "window sinks"),
    Form("paged", SERVING, "fp8 tree softcap", 7),
    Form("decode", calls.DEFAULT, "fp8-by-head alibi window misaligned", 1),
    Form("padded", Geometry(4, 2, 128), "alibi window"),
    Form("paged", Geometry(6, 2, 96), "alibi sinks", 1),
    Form("decode", Geometry(16, 1, 576, 512, BF16), "latent", 64),
    Form("paged", Geometry(72, 1, 512, 512), "latent window sinks int64", 32),
    Form("dense", Geometry(4, 2, 128, dtype=BF16), "block_mask score_mod sinks max-logits"),
    Form("varlen", calls.DEFAULT, "mask_mod invariant softcap", functions=1),
    Form("paged", SERVING, "e5m2 causal-flags score_mod", 1, functions=2),
    Form("paged", SERVING, "forked sinks"),
    Form("paged", calls.DEFAULT, "tree window"),
    Form("decode", Geometry(16, 1, 576, 512, BF16), "latent q_rope fp8 forked", 64),
]


@st.composite
def any_form(draw, storages=STORAGES, *, most_heads=8, emulated=False):
    """`emulated` keeps to what the Hopper kernels take, in the emulator's only dtype."""
    storage = draw(st.sampled_from(storages))
    own = OF_PAGED_CALLS if storage in PAGED else OF_TRAINING + OF_DENSE_CALLS * (storage in DENSE)
    candidates = [
        feature
        for feature in (*EVERYWHERE, "any-strides", "invariant", *own)
        if not emulated or feature not in (*NOT_ON_HOPPER, "q_rope")
    ]
    features = [feature for feature in candidates if draw(st.sampled_from([False, False, False, True]))]
    if {"dropout", "invariant"} <= {*features}:
        features.remove("dropout")
    if "tree" in features:
        features = [feature for feature in features if feature not in ("alibi", "score_mod", "mask_mod")]
    groups = [
        (heads, kv) for heads, kv in ((2, 1), (1, 1), (2, 2), (3, 1), (4, 2), (7, 1), (6, 3)) if heads <= most_heads
    ]
    dim = draw(st.sampled_from([64, 128, 32, 80] if emulated else [16, 24, 64, 80, 17]))
    v_dim = draw(st.sampled_from([16, dim] if "latent" in features or emulated else [dim, 8, 40]))
    dtype = draw(st.sampled_from([torch.float16] if emulated else [torch.float16, BF16, torch.float32]))
    geometry = Geometry(*draw(st.sampled_from(groups)), dim, v_dim, dtype)
    return Form(storage, geometry, " ".join(features), draw(st.sampled_from([16, 1, 5, 48])), draw(numbers(0, 999)))


class Case(NamedTuple):
    form: Form
    lengths: list[tuple[int, int]]
    scalars: dict  # the options that are not tensors
    spare: int  # rows of padding
    layout: str
    spare_page: int  # what the table's unused entries hold
    route: str  # of a paged call
    through_lse: bool
    sharpness: float  # the deviation of the scores, at the default scale
    sink_nats: float  # by which the first key is lifted

    @property
    def is_peaked(self):
        return self.sink_nats > 0 or self.sharpness > 2


@st.composite
def cases(draw, forms, *, longest, peaked=True):
    """`longest` bounds the queries and the keys of a sequence. `peaked` draws peaked scores too."""
    form = draw(forms)
    edges = (37, 0, 1, 2, 15, 16, 17, 63, 64, 65, 127, 128, 129, 255, 256, 257, 1023, 1025)
    queries, keys = (numbers(*(edge for edge in edges if edge < most), most) for most in longest)
    lengths = [(draw(queries), draw(keys)) for _ in range(draw(st.sampled_from([2, 1, 3, 4])))]
    if form.storage == "dense":
        lengths = [tuple(max(length, 1) for length in lengths[0])] * len(lengths)
    if form.storage == "decode":
        lengths = [(1, keys) for _, keys in lengths]
    if form.has("tree"):
        lengths = [(queries, max(queries, keys)) for queries, keys in lengths]

    reach = numbers(20, 0, 1, 63, 64, 128)
    scalars = {
        "causal": draw(st.sampled_from([True, False])),
        "align": draw(st.sampled_from(["bottom_right", "bottom_right", "top_left"])),
        "scale": draw(st.sampled_from([-0.2, 0.0] if form.has("scale<=0") else [None, 0.03, 0.2])),
    }
    if not form.has("tree"):
        scalars["window"] = draw(reach if form.has("window") else st.sampled_from([None, -1])), draw(st.none() | reach)
    elif form.has("window"):
        scalars |= {"window": (draw(reach), 0), "align": "bottom_right"}
    for name, values in {"softcap": [4.0, 1.5, 50.0], "dropout": [0.25, 0.1, 0.6]}.items():
        if form.has(name):
            scalars[name.replace("dropout", "dropout_p")] = draw(st.sampled_from(values))
    scalars |= {name: True for name in ("invariant", "deterministic") if form.has(name)}
    return Case(
        form,
        lengths,
        scalars,
        spare=draw(st.sampled_from([2, 3, 70] if form.suits_hopper else [2, 0, 70])),  # it takes no empty tensor
        layout=draw(st.sampled_from(["bshd", "bhsd", "sbhd"])),
        spare_page=draw(st.sampled_from([0, -1, 2**31 - 1])),
        route=draw(st.sampled_from(["refreshed plan", "call", "plan from metadata", "plan for more rows"])),
        through_lse=draw(st.sampled_from([True, False])),
        sharpness=draw(st.sampled_from([2.0, 1.0, 6.0])) if peaked else 2.0,
        sink_nats=draw(st.sampled_from([0, 19, 0, 9, 30])) if peaked else 0,
    )


def _one_of(*choices):
    return choices[torch.randint(len(choices), ())]


def restrided(tensor, form):
    """The same values with their axes stored in any order, and NaN around their rows."""
    outer = tensor.ndim if form.has("any-strides") else tensor.ndim - 1
    order = [*torch.randperm(outer).tolist(), *range(outer, tensor.ndim)]
    pad = _one_of(0, 1, 3) if form.has("any-strides") else _one_of(0, 16) + -tensor.shape[-1] % 16
    stored = calls.embedded(tensor.permute(order), offset=1 if form.has("misaligned") else _one_of(0, 16), pad=pad)
    return stored.movedim(list(range(tensor.ndim)), order)


def _longest(case):
    return max(range(len(case.lengths)), key=lambda request: case.lengths[request][1])


def _shared_keys(case):
    """Every request of a forked batch begins as the longest does, for up to this many keys."""
    return case.lengths[_longest(case)][1] * 7 // 8


def _paged_call(case, sequences):
    form, device = case.form, sequences[0].q.device
    v_dim = sequences[0].v.shape[-1]
    if form.has("latent"):
        sequences = [calls.Sequence(q, k, k[..., :v_dim]) for q, k, _ in sequences]
    decode, pages = form.storage == "decode", max(-(-keys // form.page_size) for _, keys in case.lengths)
    width = pages + _one_of(0, 1, 9)
    call = calls.paged(sequences, form.page_size, decode=decode, tail=0 if decode else case.spare, width=width)
    if form.has("forked"):
        table, whole = call.arguments["page_table"], _shared_keys(case) // form.page_size
        for row, (_, keys) in zip(table, case.lengths, strict=True):
            row[: min(keys // form.page_size, whole)] = table[_longest(case), : min(keys // form.page_size, whole)]
    left = case.scalars.get("window", (None, None))[0]
    if left not in (None, -1) and case.scalars["align"] == "bottom_right" and not form.has("tree"):
        call = calls.without_old_pages(call, left)
    table = call.arguments["page_table"]
    call = call.replace(page_table=table.where(table != 0, case.spare_page))
    if form.has(*FP8_CACHES):
        by_head = [0.01 + torch.rand(form.geometry.kv_heads, device=device) for _ in "kv"]
        k_scale, v_scale = by_head if form.has("fp8-by-head") else (0.013, 0.4)
        dtype = torch.float8_e5m2 if form.has("e5m2") else calls.FP8
        call = calls.quantised(call, k_scale, k_scale if form.has("latent") else v_scale, dtype)
    if form.has("q_rope"):
        q, rotary = call.arguments["q"], 64 if form.geometry.dim > 512 else 8
        call = call.replace(q=q[..., :-rotary], q_rope=q[..., -rotary:])
    return call


def _picked_blocks(case, call):
    """A block mask, and for the oracle the same as a tensor."""
    rows, keys = (call.arguments[side].shape[case.layout.index("s")] for side in "qk")
    kind = case.form.functions  # kernels are compiled for the block size, and for which axes are broadcast
    size, device = 64 if kind & 4 else 128, call.arguments["q"].device
    shape = 1 if kind & 1 else len(case.lengths), 1 if kind & 2 else case.form.geometry.heads, -(-rows // size)
    blocks = -(-keys // size)
    picks = torch.rand(*shape, blocks + 2, device=device).argsort()[..., : blocks // 2 + 1] - 1  # -1 and one too many
    seen = (picks[..., None] == torch.arange(keys, device=device) // size).any(-2).repeat_interleave(size, 2)
    mask = rapt.BlockMask.from_indices(picks, q_len=rows, kv_len=keys, block_size=size)
    return {"block_mask": mask, "dense_block_mask": seen[:, :, :rows]}


def _tensor_options(case, call):
    form, q = case.form, call.arguments["q"]
    batch, heads, options = len(case.lengths), form.geometry.heads, {}
    if form.has("sinks"):
        options["sinks"] = 2 + 2 * torch.rand(heads, device=q.device)
    if form.has("alibi"):
        options["alibi_slopes"] = torch.rand(_one_of((heads,), (batch, heads)), device=q.device) / 8
    if form.has("tree"):
        width = max(queries for queries, _ in case.lengths) + _one_of(1, 9)
        options["tree_mask"] = torch.rand(len(q), width, device=q.device) < 0.6
        if form.has("window"):
            options["tree_positions"] = positions = torch.zeros(len(q), dtype=torch.int32, device=q.device)
            for start, (queries, keys) in zip(call.starts, case.lengths, strict=True):
                depths = torch.rand(queries) * torch.arange(1, queries + 1)
                positions[start : start + queries] = keys - queries + depths.int()
    if form.has("causal-flags"):
        options["causal"] = torch.rand(batch, device=q.device) < 0.5
    functions = mods.Drawn(form.functions, q.device)
    options |= {name: getattr(functions, name) for name in filter(form.has, ("score_mod", "mask_mod"))}
    if form.has("block_mask"):
        options |= _picked_blocks(case, call)
    for name in filter(form.has, ("bias", "mask")):
        rows, keys = (call.arguments[side].shape[case.layout.index("s")] for side in "qk")
        shape = _one_of(1, batch), _one_of(1, heads), _one_of(1, rows), -(-keys // 16) * 16
        values = torch.randn(shape, device=q.device)
        options[name] = (values.to(q.dtype) if name == "bias" else values < 0.5)[..., :keys]
    return options


def build(case, device):
    """Returns the call and its options."""
    form = case.form
    sequences = calls.random_sequences(case.lengths, device, form.geometry, sharpness=case.sharpness)
    for _, *own in sequences if form.has("forked") else ():
        for part, parents in zip(own, sequences[_longest(case)][1:], strict=True):
            part[: _shared_keys(case)] = parents[: min(len(part), _shared_keys(case))].clone()
    if case.sink_nats:
        sequences = [calls.saturate(sequence, case.sink_nats, case.scalars["scale"]) for sequence in sequences]
    if form.storage in PAGED:
        call = _paged_call(case, sequences)
    elif form.storage in DENSE:
        call = calls.dense(sequences, case.layout, pad=case.spare if form.storage == "padded" else None)
    else:
        gap = _one_of(0, 1, 66) if form.storage == "gaps" else None
        call = calls.varlen(sequences, gap=gap, head=_one_of(0, 5), tail=case.spare)

    tensors = {name: value for name, value in call.arguments.items() if isinstance(value, torch.Tensor)}
    views = {name: restrided(tensor, form) for name, tensor in tensors.items() if tensor.ndim > 2}
    if form.has("latent"):
        views["v_cache"] = views["k_cache"][..., : views["v_cache"].shape[-1]]
    if form.has("int64"):
        views |= {name: calls.strided_int64(x) for name, x in tensors.items() if x.dtype == torch.int32}
    call = call.replace(**views)
    return call, case.scalars | _tensor_options(case, call)


def dirty_output(case, call):
    q, v_dim = call.arguments["q"], call.sequences[0].v.shape[-1]
    return restrided(q.new_full((*q.shape[:-1], v_dim), math.nan), case.form)
