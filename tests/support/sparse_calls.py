"""Sparse calls over poisoned pools, and their judgement by the dense oracle on each token's gathered rows."""

import math
from itertools import accumulate
from typing import NamedTuple

import checks
import oracle
import torch

import rapt

DIFFERENTIABLE = ("q", "kv", "extra_kv", "sinks")


class SparseCall(NamedTuple):
    arguments: dict
    lists: list  # each token's rows, without the -1s

    def replace(self, **changes):
        return self._replace(arguments=self.arguments | changes)


def from_lists(lists, q, kv, *, ragged=True, page_size=None, extra_rows=None, index_dtype=torch.int32):
    """Rows that no list names hold NaN. So do the gaps between pages, and flat indices have junk on both sides."""
    real = [[row for row in own if row >= 0] for own in lists]
    unnamed = torch.ones(len(kv), dtype=torch.bool)
    unnamed[[row for own in real for row in own]] = False
    kv = kv.masked_fill(unnamed[:, None].to(kv.device), math.nan)
    arguments = {"q": q}
    if extra_rows is not None:
        kv, arguments["extra_kv"] = kv[: len(kv) - extra_rows], kv[len(kv) - extra_rows :].clone()
    if page_size is not None:
        pages = kv.unflatten(0, (-1, page_size))
        kv = torch.cat([pages, torch.full_like(pages[:, :1], math.nan)], 1)[:, :page_size]
    if ragged:
        indices = [0, 10**6, *(row for own in lists for row in own), 10**6, 0]
        offsets = list(accumulate(map(len, lists), initial=2))
        arguments["offsets"] = torch.tensor(offsets, dtype=index_dtype, device=q.device)
    else:
        width = max(map(len, lists))
        indices = [[*own, *[-1] * (width - len(own))] for own in lists]
    return SparseCall(
        arguments | {"kv": kv, "indices": torch.tensor(indices, dtype=index_dtype, device=q.device)}, real
    )


def random_call(lengths, device, *, heads=4, dim=64, dtype=torch.float16, rows=96, **storage):
    """Lists repeat rows, and about one entry in eight is -1."""
    lists = [torch.randint(rows, (n,)).masked_fill(torch.rand(n) < 0.125, -1).tolist() for n in lengths]
    q, kv = 2 * torch.randn(len(lengths), heads, dim), torch.randn(rows, dim)
    return from_lists(lists, q.to(device, dtype), kv.to(device, dtype), **storage)


def _pool(arguments):
    return torch.cat([arguments[name].flatten(0, -2) for name in ("kv", "extra_kv") if name in arguments])


def _token_inputs(arguments, pool, token, rows):
    k = pool[rows][:, None]
    options = {name: arguments[name] for name in ("scale", "softcap", "sinks") if name in arguments}
    return (arguments["q"][token : token + 1], k, k[..., : arguments.get("v_dim")]), options


def run(backend, call):
    """Returns (out, lse), having given the call a dirty output and a dirty workspace of the exact size."""
    arguments = call.arguments | {"pipeline": backend.name, "return_lse": True}
    q = arguments["q"]
    out = checks.Guarded((*q.shape[:-1], arguments.get("v_dim", q.shape[-1])), q.dtype, q.device)
    explanation = rapt.explain(rapt.sparse_attention, **arguments, out=out.tensor)
    assert explanation.pipeline == f"{backend.name}.sparse"
    workspace = checks.Guarded((explanation.workspace_bytes,), torch.uint8, q.device)
    with checks.dirty_allocations():
        results = rapt.sparse_attention(**arguments, out=out.tensor, workspace=workspace.tensor)
    assert out.is_intact(), "the call wrote outside its output"
    assert workspace.is_intact(), "the call wrote outside its workspace"
    return results


def assert_right(call, out, lse, only=None):
    pool = _pool(call.arguments)
    for token in range(len(call.lists)) if only is None else only:
        tensors, options = _token_inputs(call.arguments, pool, token, call.lists[token])
        name = f"token {token} of {len(call.lists)} ({len(call.lists[token])} rows)"
        oracle.assert_matches(out[token : token + 1], lse[token : token + 1], *tensors, name=name, **options)


def check(backend, call, **options):
    call = call.replace(**options)
    out, lse = run(backend, call)
    assert_right(call, out, lse)
    return out, lse


def _leaves(call, dtype=None):
    given = (name for name in DIFFERENTIABLE if name in call.arguments)
    return {name: call.arguments[name].detach().to(dtype).requires_grad_() for name in given}


def gradients(backend, call, incoming):
    """`incoming` holds the gradients of the output and, if it has two, of the LSE."""
    leaves = _leaves(call)
    arguments = {"deterministic": False} | call.arguments | leaves | {"pipeline": backend.name, "return_lse": True}
    with checks.dirty_allocations():
        results = rapt.sparse_attention(**arguments)[: len(incoming)]
        return dict(zip(leaves, torch.autograd.grad(results, list(leaves.values()), incoming), strict=True))


def _oracle_gradients(call, incoming, dtype):
    leaves = _leaves(call, dtype)
    arguments = call.arguments | leaves
    pool, results = _pool(arguments), []
    for token, rows in enumerate(call.lists):
        tensors, options = _token_inputs(arguments, pool, token, rows)
        results.append(oracle.attend(*tensors, dtype=dtype, **options))
    results = [torch.cat(parts) for parts in zip(*results, strict=True)][: len(incoming)]
    grads = torch.autograd.grad(results, list(leaves.values()), [given.to(dtype) for given in incoming])
    return {name: grad.double() for name, grad in zip(leaves, grads, strict=True)}


def random_incoming(call, through_lse=True):
    q = call.arguments["q"]
    of_out = torch.randn_like(q)[..., : call.arguments.get("v_dim")]
    return (of_out, torch.randn(q.shape[:-1], device=q.device)) if through_lse else (of_out,)


def check_gradients(backend, call, incoming=None, **options):
    call = call.replace(**options)
    incoming = incoming or random_incoming(call)
    found, dtype = gradients(backend, call, incoming), call.arguments["q"].dtype
    exact, plain = (_oracle_gradients(call, incoming, precision) for precision in (torch.float64, dtype))
    for name, grad in found.items():
        assert (grad.shape, grad.dtype) == (call.arguments[name].shape, call.arguments[name].dtype), name
        error, plain_error = ((grads - exact[name]).norm() for grads in (grad, plain[name]))
        allowed = 2 * plain_error + 2 * torch.finfo(dtype).eps * exact[name].norm()
        assert error <= allowed < math.inf, f"d{name} errs by {error:.3g}, and {allowed:.3g} is allowed"
        assert (grad[call.arguments[name].isnan()] == 0).all(), f"d{name} is not 0 in a row that no list names"
    return found
