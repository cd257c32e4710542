"""Differentiates a call in unforgiving surroundings, and judges the gradients against fp64 autograd of the oracle."""

import math
from typing import NamedTuple

import checks
import interpreter
import oracle
import torch
from calls import Sequence
from torch import Tensor

import rapt

PARAMETERS = ("bias", "sinks")


class Pass(NamedTuple):
    """What went through a forward and a backward pass."""

    out: Tensor
    lse: Tensor
    out_grad: Tensor
    lse_grad: Tensor | None
    grads: dict[str, Tensor]  # of q, k and v, and of the parameters that were given


def key_side(call):
    """The call, with `rows` and `split` cutting tensors that are shaped like k."""
    if "layout" in call.arguments:
        rows = call.arguments["k"].shape[call.arguments["layout"].index("s")]
        starts = [entry * rows for entry in range(len(call.sequences))]
    else:
        starts = call.arguments["kv_offsets"].tolist()[:-1]
    return call._replace(starts=starts, sequences=[Sequence(k, k, v) for _, k, v in call.sequences])


def _padding(side, tensor):
    padding = torch.ones(len(side.rows(tensor)), dtype=torch.bool)
    for start, (rows, _, _) in zip(side.starts, side.sequences, strict=True):
        padding[start : start + len(rows)] = False
    return padding.to(tensor.device, non_blocking=True)


def incoming(call, result):
    """A random gradient for an output or LSE, with NaN in the rows that no sequence owns."""
    rows = torch.randn_like(call.rows(result))
    rows.masked_fill_(_padding(call, result).view(-1, *[1] * (rows.ndim - 1)), math.nan)
    if "layout" not in call.arguments:
        return rows
    axes = [call.arguments["layout"].index(axis) for axis in "bsh"]
    return rows.unflatten(0, [result.shape[axis] for axis in axes[:2]]).movedim((0, 1, 2), axes).contiguous()


def leaves_of(arguments):
    given = (name for name in ("q", "k", "v", *PARAMETERS) if arguments.get(name) is not None)
    return {name: arguments[name].detach().requires_grad_() for name in given}


def backpropagate(call, out, lse, leaves, *, through_lse=False, restride=lambda gradient: gradient):
    out_grad, lse_grad = restride(incoming(call, out)), restride(incoming(call, lse)) if through_lse else None
    results, given = ((out, lse), (out_grad, lse_grad)) if through_lse else (out, out_grad)
    with checks.dirty_allocations():
        grads = torch.autograd.grad(results, list(leaves.values()), given)
    return Pass(out.detach(), lse.detach(), out_grad, lse_grad, dict(zip(leaves, grads, strict=True)))


def run(backend, call, *, through_lse=False, restride=lambda gradient: gradient, **options):
    """Both passes on `backend`, with NaN in all fresh memory. `restride` may give the incoming gradients any form."""
    # Poisoning goes through PyTorch's deterministic mode, which Rapt would otherwise follow.
    arguments = {"deterministic": False} | call.arguments | options | {"pipeline": backend.name, "return_lse": True}
    leaves = leaves_of(arguments)
    backward = rapt.explain(call.fn, **arguments | leaves).backward_pipeline
    assert backward.partition(".")[0] == backend.name.partition(".")[0]
    with checks.dirty_allocations(), interpreter.two_workers(backend):
        out, lse = call.fn(**arguments | leaves)
    return backpropagate(call, out, lse, leaves, through_lse=through_lse, restride=restride)


def _oracle_gradients(call, done, indices, options, dtype):
    """Returns the gradients, and the size of the term that the softmax's derivative subtracts on the way to them.

    Both map ("q", sequence) and the like, and (parameter, None), to a tensor.
    """

    def leaf(tensor):
        return tensor.detach().to(dtype).requires_grad_()

    parameters = {name: leaf(options[name]) for name in PARAMETERS if options.get(name) is not None}
    leaves = {(name, None): tensor for name, tensor in parameters.items()}
    out_grads = call.split(done.out_grad)
    lse_grads = None if done.lse_grad is None else call.split(done.lse_grad)
    results, given, lses, row_sums = [], [], [], []
    for index in indices:
        q, k, v = leaves["q", index], leaves["k", index], leaves["v", index] = tuple(map(leaf, call.sequences[index]))
        out, lse = oracle.attend(q, k, v, dtype=dtype, **checks.options_of(call, index, options | parameters))
        results += [out] if lse_grads is None else [out, lse]
        given += [out_grads[index].to(dtype)] + ([] if lse_grads is None else [lse_grads[index].to(dtype)])
        lses.append(lse)
        row_sums.append((out.detach() * out_grads[index]).norm(dim=-1))

    def differentiate(outputs, output_grads):
        grads = torch.autograd.grad(
            outputs, list(leaves.values()), output_grads, retain_graph=True, materialize_grads=True
        )
        return {key: grad.double() for key, grad in zip(leaves, grads, strict=True)}

    return differentiate(results, given), differentiate(lses, row_sums) if dtype == torch.float64 else None


def _wrong_rows(found, exact, plain, subtracted, eps):
    """One wrong row vanishes in the norm of thousands, so each is also held to a bound by itself.

    A row's gradient may cancel to nothing, as with a single key, and its error is then in proportion to the terms that
    cancelled. Rows far below their sequence's mean may underflow. A row with no terms at all must be exactly zero.
    """
    own = exact.norm(dim=-1) + subtracted.norm(dim=-1)
    size = own + own.square().mean().sqrt()
    plain_error = ((plain - exact).norm(dim=-1) / size).nan_to_num(0, 0).max()
    allowed = torch.where(own == 0, 0, 2 * (2 * plain_error + 2 * eps) * size)
    return ~((found - exact).norm(dim=-1) <= allowed)


def _norm(tensors):
    return torch.stack([tensor.norm() for tensor in tensors]).norm()


def assert_right(call, done, /, *, only=None, keys=None, by_rows=False, cancelling=False, peaked=False, **options):
    """The gradients of every sequence (or of those in `only`) have the promised error, and padding's are 0.

    `keys` is a call that stores k and v as the gradients do, if `call` does not. `by_rows` leaves out the bound on a
    whole gradient's relative error, which chance breaks where that is a few rows or a sum that nearly cancels.
    Most inputs are held to less than the promised bound. `cancelling` grants its term for the rounding of the output,
    and `peaked` that for the rounding of a large LSE.
    """
    indices = range(len(call.sequences)) if only is None else only
    dtype, sides = done.out.dtype, {"q": call, **dict.fromkeys("kv", key_side(keys or call))}
    exact, subtracted = _oracle_gradients(call, done, indices, options, torch.float64)
    plain, _ = _oracle_gradients(call, done, indices, options, dtype)
    eps = torch.finfo(dtype).eps + (oracle.score_rounding(done.lse) if peaked else 0)

    assert done.grads.keys() == {name for name, _ in exact}
    claims = []  # (a device's verdict, its explanation)
    for name, grad in done.grads.items():
        like = sides[name].arguments[name] if name in sides else options[name]
        assert (grad.shape, grad.dtype) == (like.shape, like.dtype), name
        if name in sides:
            parts = sides[name].split(grad)
            found = {(name, index): parts[index].double() for index in indices}
            stray = (sides[name].rows(grad) != 0).flatten(1).any(1) & _padding(sides[name], grad)
            claims.append((~stray.any(), lambda n=name, s=stray: f"d{n} is not 0 in padding rows {oracle.where(s)}"))
        else:
            found = {(name, None): grad.double()}
        for key in (key for key in found if found[key].numel()):
            wrong = _wrong_rows(found[key], exact[key], plain[key], subtracted[key], eps)
            claims.append((~wrong.any(), lambda k=key, w=wrong: f"d{k[0]} of sequence {k[1]}: rows {oracle.where(w)}"))
        if by_rows:
            continue

        size = _norm(exact[key] for key in found)
        error, plain_error = (_norm(grads[key] - exact[key] for key in found) / size for grads in (found, plain))
        allowed = 2 * plain_error + 2 * eps
        if cancelling:
            allowed += eps * _norm(subtracted[key] for key in found) / size
        # A gradient that is zero throughout has no relative error; its rows were judged above.
        within = (size == 0) | (allowed.isfinite() & (error <= allowed))
        claims.append((within, lambda n=name, e=error, a=allowed: f"d{n} errs by {e:.3g}, and {a:.3g} is allowed"))

    # Read in one go: with many test processes on one GPU, every wait for it is long.
    verdicts = torch.stack([verdict for verdict, _ in claims]).tolist()
    faults = [explain() for holds, (_, explain) in zip(verdicts, claims, strict=True) if not holds]
    shown = {name: value for name, value in options.items() if not isinstance(value, Tensor | list)}
    lengths = [(len(q), len(k)) for q, k, _ in call.sequences[:12]]
    assert not faults, f"{call.fn.__name__} {shown} on {lengths}: " + "; ".join(faults[:8])


def check(backend, call, *, through_lse=False, restride=lambda gradient: gradient, **options):
    done = run(backend, call, through_lse=through_lse, restride=restride, **options)
    assert_right(call, done, **options)
    return done
