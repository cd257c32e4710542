"""For any layout and options, both passes work in a dirty workspace of just the size that `explain` reports."""

import bounds
import calls
import gradients
import packing
import pytest
import torch
from calls import Geometry
from checks import Guarded, assert_right
from hypothesis import strategies as st
from properties import case_count, for_all, numbers

import rapt
from rapt.ops.unpaged import ATTENTION
from rapt.problem.unpaged import Inputs

pytestmark = pytest.mark.training

# On a GPU only the lengths and the strides vary freely: (layouts, padding, geometry, options) that other tests compile.
COMPILED_FORMS = [
    (["bshd_bs2hd", "sbhd_sbh2d", "sbhd_bshd_bshd"], None, calls.DEFAULT, {}),
    (["bshd_bsh2d", "sbhd_sbhd_sbhd"], 2, calls.DEFAULT, {}),
    (["thd_t2hd", "thd_thd_thd"], None, calls.DEFAULT, {}),
    (["thd_th2d"], None, calls.DEFAULT, {"window": (70, 9), "deterministic": True}),
    (["bshd_bs2hd"], None, Geometry(16, 2, 128, dtype=torch.bfloat16), {"deterministic": True}),
    (["bshd_bs2hd"], None, Geometry(71, 1), {}),
]


@st.composite
def any_form(draw):
    layout = draw(st.sampled_from(packing.LAYOUTS))
    kv_heads, group = draw(st.integers(1, 2)), 1 if "3" in layout else draw(st.integers(1, 3))
    dim = draw(st.sampled_from([16, 40]))
    v_dim = draw(st.sampled_from([dim, 24])) if layout.count("_") == 2 else dim
    optional = {"window": st.just((9, 2)), "softcap": st.just(5.0), "deterministic": st.booleans()}
    options = draw(st.fixed_dictionaries({}, optional=optional))
    if draw(st.booleans()):
        options["sinks"] = torch.linspace(1, 2, kv_heads * group)
    return [layout], draw(st.sampled_from([None, 0, 3])), Geometry(kv_heads * group, kv_heads, dim, v_dim), options


@st.composite
def cases(draw, backend):
    layouts, pad, geometry, options = draw(st.sampled_from(COMPILED_FORMS) if backend.on_gpu else any_form())
    layout = draw(st.sampled_from(layouts))
    length = numbers(40, 1, 300 if backend.on_gpu else 70)
    lengths = draw(st.lists(st.tuples(length, length), min_size=1, max_size=3))
    if "3" in layout:
        lengths = [(queries, queries) for queries, _ in lengths]
    if pad is None and "s" in layout:
        lengths = lengths[:1] * len(lengths)
    torch.manual_seed(0)
    packed = packing.pack(calls.random_sequences(lengths, backend.device, geometry), layout, pad=pad)
    options = {"causal": draw(st.booleans()), **options}
    if not backend.on_gpu and "t" not in layout and draw(st.booleans()):
        outer = [draw(st.sampled_from([1, size])) for size in (len(lengths), geometry.heads)]
        options["bias"] = torch.randn(*outer, *(max(side) + (pad or 0) for side in zip(*lengths, strict=True)))
    return packed, options


def in_exact_workspace(size, device, step):
    """Runs `step(workspace)` between guards, having seen it refuse one byte less."""
    workspace = Guarded((size,), torch.uint8, device)
    if size:
        with pytest.raises(ValueError, match="workspace"):
            step(workspace.tensor[:-1])
    result = step(workspace.tensor)
    assert workspace.is_intact(), "the pass wrote outside its workspace"
    return result


def check_both_passes(backend, packed, options):
    parameters = {name: options[name].detach().requires_grad_() for name in gradients.PARAMETERS if name in options}
    settings = {**options, **parameters, "return_lse": True, "pipeline": backend.name}
    arguments = {"layout": packed.layout, **packed.metadata, **settings}
    explanation = rapt.explain(rapt.packed_attention, *packed.tensors, **arguments)
    with torch.no_grad():
        out, lse = in_exact_workspace(
            explanation.workspace_bytes,
            backend.device,
            lambda workspace: rapt.packed_attention(*packed.tensors, **arguments, workspace=workspace),
        )
    assert_right(packed.queries, out, lse, **options)

    def guarded(tensor):
        return Guarded(tensor.shape, tensor.dtype, tensor.device)

    own, of_parameters = list(map(guarded, packed.tensors)), {name: guarded(x) for name, x in parameters.items()}
    parameter_grads = {name: buffer.tensor for name, buffer in of_parameters.items()}
    written = [buffer.tensor for buffer in own]
    buffers = *(*written, None, None)[:3], parameter_grads.get("bias"), parameter_grads.get("sinks")
    wanted = tuple(buffer is not None for buffer in buffers)
    inputs = Inputs(*(*packed.tensors, None, None)[:3], packed.layout, **packed.metadata)
    given = gradients.incoming(packed.queries, out), gradients.incoming(packed.queries, lse)
    backward = torch.no_grad()(ATTENTION.backward.run)
    in_exact_workspace(
        explanation.backward_workspace_bytes,
        backend.device,
        lambda workspace: backward(
            (*given, out, lse, wanted, inputs), settings | {"out": buffers, "workspace": workspace}
        ),
    )
    assert all(buffer.is_intact() for buffer in (*own, *of_parameters.values())), "backward wrote outside a gradient"
    done = gradients.Pass(out, lse, *given, packed.unstacked(written) | parameter_grads)
    gradients.assert_right(packed.queries, done, keys=packed.keys, **options)


def test_sizing_and_the_real_pass_agree(backend):
    def holds(case):
        with bounds.enforced():
            check_both_passes(backend, *case)

    for_all(holds, cases(backend), count=case_count(6 if backend.interpreted else 30, share=0.03))
