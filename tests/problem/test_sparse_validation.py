"""What `sparse_attention` refuses, and which pipeline it takes."""

import pytest
import torch

import rapt
from rapt.ops.registries import SPARSE
from rapt.problem.hardware import TARGETS
from rapt.problem.sparse import SparseProblem

Q, KV, INDICES = torch.zeros(3, 2, 8), torch.zeros(5, 8), torch.zeros(3, 4, dtype=torch.int32)
OFFSETS = torch.arange(4)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": Q[0]}, ValueError, "q has shape"),
        ({"q": Q[:, :0]}, ValueError, "q has 0 heads"),
        ({"q": torch.zeros(3, 2, 577)}, ValueError, "from 1 to 576"),
        ({"kv": KV.half()}, TypeError, "kv has dtype"),
        ({"kv": KV[0]}, ValueError, r"kv has shape \[8\]"),
        ({"kv": KV[:, :4]}, ValueError, "kv has 4"),
        ({"kv": KV.to("meta")}, ValueError, "kv is on device meta"),
        ({"kv": KV[:1].expand(2**30, 8)}, ValueError, "at most 1073741823"),
        ({"extra_kv": KV[None, None]}, ValueError, "extra_kv has shape"),
        ({"extra_kv": KV.T.contiguous().T}, rapt.UnsupportedError, "strides"),
        ({"indices": INDICES.float()}, TypeError, "indices has dtype"),
        ({"indices": INDICES.tolist()}, TypeError, "indices is of type list"),
        ({"indices": INDICES[:2]}, ValueError, r"it must be \[3, k\]"),
        ({"indices": INDICES.flatten()}, ValueError, "1-D with offsets"),
        ({"offsets": OFFSETS}, ValueError, "with offsets it must be 1-D"),
        ({"indices": INDICES.flatten(), "offsets": OFFSETS[:3]}, ValueError, r"offsets has shape \[3\]"),
        ({"v_dim": 9}, ValueError, "v_dim is 9"),
        ({"v_dim": 0}, ValueError, "v_dim is 0"),
        ({"v_dim": True}, TypeError, "v_dim is True"),
        ({"sinks": torch.zeros(3)}, ValueError, "sinks has shape"),
        ({"scale": float("nan")}, ValueError, "scale is nan"),
        ({"out": Q}, ValueError, "out overlaps q"),
        ({"out": Q[..., :4].clone()}, ValueError, "out has shape"),
        ({"q": Q.clone().requires_grad_(), "out": Q.clone()}, rapt.UnsupportedError, "out was given"),
        ({"pipeline": "hopper.forward"}, ValueError, "it must be None or one of"),
        ({"pipeline": "hopper"}, rapt.UnsupportedError, "sm90"),
        *(
            ({name: value}, rapt.UnsupportedError, f"{name} was given to a sparse call")
            for name, value in {
                "causal": True,
                "window": (3, 0),
                "align": "top_left",
                "bias": Q,
                "mask": Q.bool(),
                "alibi_slopes": torch.zeros(2),
                "dropout_p": 0.1,
            }.items()
        ),
    ],
)
def test_refusals(changes, error, message):
    arguments = {"q": Q, "kv": KV, "indices": INDICES} | changes
    for call in (rapt.sparse_attention, lambda **given: rapt.explain(rapt.sparse_attention, **given)):
        with pytest.raises(error, match=message):
            call(**arguments)


def explain(tokens, width, *, dim=512, rows=2**21, **options):
    q, kv = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in ((tokens, 64, dim), (rows, dim)))
    indices = torch.empty(tokens, width, dtype=torch.int32, device="meta")
    return rapt.explain(rapt.sparse_attention, q, kv, indices, target="sm90", **options)


def test_the_hopper_kernel_takes_the_model_s_dims():
    for forced in (None, "hopper"):
        report = explain(128, 640, pipeline=forced)
        assert (report.pipeline, report.backward_pipeline) == ("hopper.sparse", "hopper.sparse_backward")
    assert explain(128, 640, dim=128).pipeline == "portable.sparse"
    with pytest.raises(rapt.UnsupportedError, match="not 128"):
        explain(128, 640, dim=128, pipeline="hopper")


def test_only_small_batches_are_split_and_the_workers_bound_the_scratch():
    assert explain(128, 640).workspace_bytes == explain(4096, 640).workspace_bytes == 0
    assert 0 < explain(1, 640).workspace_bytes < explain(1, 2**20).workspace_bytes == explain(8, 2**20).workspace_bytes


@pytest.mark.parametrize(("tokens", "width", "workers"), [(8, 640, 40), (32, 640, 128), (50, 2**16, 132), (1, 1152, 9)])
def test_short_lists_get_a_whole_number_of_workers_each(tokens, width, workers):
    problem = SparseProblem(torch.bfloat16, tokens, 64, 512, 512, 2**21, width, False, 1.0)
    assert SPARSE.select(problem, TARGETS["sm90"], "hopper").config.workers == workers


@pytest.mark.parametrize(("tokens", "width", "splits"), [(80, 640, False), (80, 4096, True), (160, 2048, True)])
def test_lists_are_split_where_that_saves_more_than_the_combine_takes(tokens, width, splits):
    assert (explain(tokens, width).workspace_bytes > 0) == splits
