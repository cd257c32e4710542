"""A layer's step over a cache. Prefill, decode and drafts take the same path.

New rows are read from the step's own tensors and go to the rings afterwards, so a chunk of any length finds the rings
as the step before left them.
"""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from rapt.dsv4.config import roundings
from rapt.dsv4.fusion import call_norm, fuses_norm, has_global_hooks, refuse_bypassed
from rapt.dsv4.launch import beside_attention, launch
from rapt.dsv4.projections import are_plain, input_dtypes, project, project_in_fp32
from rapt.dsv4.state import LayerState, as_pool
from rapt.dsv4.step import Step
from rapt.dsv4.weights import compressors_of, fp32_projections, input_projections, project_output, query_projections
from rapt.ops.indexer import select_entries
from rapt.ops.sparse import sparse_attention
from rapt.problem.dsv4.records import (
    Compress,
    Compressor,
    Gates,
    Listing,
    NormRope,
    Rounding,
    RowWrite,
    StateUpdate,
    Translate,
    Vectors,
    WindowWrite,
)
from rapt.problem.scalars import wrong_type
from rapt.problem.tensors import COMPUTE_DTYPES, check_shape, check_tensor, refuse_gradients


class _Visit(NamedTuple):
    """One layer at one step."""

    layer: Any
    step: Step
    state: LayerState
    listing: Listing
    backend: str | None  # of all but attention

    def launch(self, record: Any) -> None:
        launch(record, self.backend)

    def transform(self, *vectors: Vectors) -> None:
        self.launch(NormRope(vectors, self.listing.lists.rotations, self.layer.config.rms_norm_eps))


def serve(layer: Any, x: Tensor, step: Step, pipeline: str | None) -> Tensor:
    visit = _check(layer, x, step, pipeline)
    if step.tokens == 0:
        return x.new_empty(x.shape, dtype=step._cache._dtype)
    with torch.no_grad():
        latent, kv, *others = _project_input(layer, x)
        _check_dtype(visit, kv)
        of_latent = _norm(visit, "q_a_norm", latent, 0, None)
        of_kv = _norm(visit, "kv_norm", kv, 1, roundings(layer.config)[0])
        visit.transform(*(each for each in (of_latent, of_kv) if each.normalise or each.rotate))
        latent, kv = of_latent.x[:, 0], _as_stored(visit, of_kv.x[:, 0])
        compressors = _compress(visit, others)
        out = project_output(layer, _attend(visit, latent, kv, others, pipeline))
        # Last, so that the step can be tried again if anything before this has failed.
        _keep(visit, kv, compressors)
    return out


@torch.no_grad()
def keep_tokens(layer: Any, x: Tensor, step: Step, kv: Tensor, gates: Sequence[Tensor]) -> None:
    """Stores a step that `attend_whole` has run: its finished rows, and the results of `gate_projections`."""
    visit = _check(layer, x, step, None)
    if step.tokens:
        _check_dtype(visit, kv)
        _keep(visit, _as_stored(visit, kv), _compress(visit, gates))


def _check(layer: Any, x: Tensor, step: Step, pipeline: str | None) -> _Visit:
    if not isinstance(step, Step):
        raise wrong_type("step", step, "what Cache.step returned, or None")
    cache, index = step._cache, layer.layer_idx
    if cache._config is not layer.config and cache._config != layer.config:
        name = next(name for name, value in asdict(layer.config).items() if getattr(cache._config, name) != value)
        raise ValueError(f"step's cache has another {name} than the layer; they must have the same config")
    if index not in cache._states:
        raise ValueError(f"step's cache has the layers {list(cache._states)}; it must have this one, {index}")
    step._check_can_run(index)
    refuse_bypassed(layer, cached=True)
    state = cache._states[index]
    device = state.rows.device
    check_tensor("hidden_states", x, input_dtypes(layer.q_a_proj, device), device)
    check_shape("hidden_states", x, (step.tokens, layer.config.hidden_size), "[step.tokens, hidden_size]")
    # Kernels take these parameters by address. PyTorch checks the others.
    read = {"sinks": layer.sinks}
    for name, module in zip(("compressor", "compressor.indexer"), compressors_of(layer), strict=False):
        read |= {f"{name}.position_bias": module.position_bias, f"{name}.kv_norm.weight": module.kv_norm.weight}
    for name, parameter in read.items():
        check_tensor(name, parameter, COMPUTE_DTYPES, device)
    if torch.is_grad_enabled():
        refuse_gradients({"hidden_states": x, **dict(layer.named_parameters())})
    return _Visit(layer, step, state, step._listings[layer.kind], beside_attention(pipeline))


def _project_input(layer: Any, x: Tensor) -> Sequence[Tensor]:
    linears = input_projections(layer)
    if not (exact := fp32_projections(layer)):
        return project(x, linears)
    gates = [project_in_fp32(x, linear) for linear in exact]
    return [*project(x, linears[:2]), *gates, *project(x, linears[2 + len(gates) :])]


def _check_dtype(visit: _Visit, kv: Tensor) -> None:
    if kv.dtype != (dtype := visit.step._cache._dtype):
        raise TypeError(f"the layer computes in {kv.dtype}; it must be the cache's dtype, {dtype}")


def _as_stored(visit: _Visit, kv: Tensor) -> Tensor:
    """The step's own rows are quantised too, or a token's result would depend on where the chunks were cut."""
    if (kv_format := visit.step._cache._kv_format) is None:
        return kv
    rows = visit.state.rows.new_empty((len(kv), visit.state.rows.shape[1]))
    visit.launch(RowWrite(kv, as_pool(rows, kv_format), None, kv_format))
    return rows


def _norm(visit: _Visit, name: str, x: Tensor, rotate: int, rounding: Rounding) -> Vectors:
    """Calls the norm if it cannot be fused, and returns what is left for the kernel to do to x, [tokens, dim]."""
    norm = getattr(visit.layer, name)
    if not fuses_norm(norm, visit.layer.config.rms_norm_eps):
        return Vectors(call_norm(name, norm, x)[:, None], rotate=rotate, rounding=rounding)
    gamma = check_tensor(f"{name}.weight", norm.weight, COMPUTE_DTYPES, x.device)
    return Vectors(x[:, None], True, gamma.contiguous(), rotate, rounding)


def _compress(visit: _Visit, projected: Sequence[Tensor]) -> tuple[Compressor, ...]:
    """Stores the entries that the step completes, which its own tokens may see."""
    compressors = tuple(
        Compressor(
            Gates(projected[2 * index], projected[2 * index + 1], module.position_bias, kv_state, score_state),
            module.kv_norm.weight.contiguous(),
            pool,
            scales,
            roundings(visit.layer.config)[index],
        )
        for index, (module, (kv_state, score_state, pool, scales)) in enumerate(
            zip(compressors_of(visit.layer), visit.state.compressors, strict=True)
        )
    )
    if compressors:
        sequences, table, turns, *_, lists = visit.listing
        eps, dtype = visit.layer.config.rms_norm_eps, visit.step._cache._dtype
        visit.launch(Compress(compressors, lists.compress_plan, sequences.slots, table, turns, eps, dtype))
    return compressors


def _attend(visit: _Visit, latent: Tensor, kv: Tensor, projected: Sequence[Tensor], pipeline: str | None) -> Tensor:
    layer, listing, lists = visit.layer, visit.listing, visit.listing.lists
    linears = query_projections(layer)
    # A hook on the indexer's projection runs even while there is nothing to choose.
    if not listing.selects and are_plain(linears[1:]) and not has_global_hooks():
        linears = linears[:1]
    queries = project(latent, linears)
    q = queries[0].view(len(kv), layer.config.num_attention_heads, layer.config.head_dim)
    norm = layer._modules.get("q_b_norm")
    if not (fused := fuses_norm(norm, layer.config.rms_norm_eps, weighted=False)):
        q = call_norm("q_b_norm", norm, q)
    if listing.selects:
        index_q = queries[1].view(len(kv), layer.config.index_n_heads, layer.config.index_head_dim)
        visit.transform(Vectors(q, fused, rotate=1), Vectors(index_q, rotate=1, rounding=roundings(layer.config)[1]))
        _select(visit, index_q, projected[-1])
    else:
        visit.transform(Vectors(q, fused, rotate=1))
    kv_format = visit.step._cache._kv_format
    out = sparse_attention(
        q,
        visit.state.kv,
        lists.indices,
        offsets=lists.offsets,
        extra_kv=as_pool(kv, kv_format),
        kv_format=kv_format,
        sinks=layer.sinks,
        pipeline=pipeline,
    )
    # The values were rotated, being the keys.
    visit.transform(Vectors(cast(Tensor, out), rotate=-1))
    return cast(Tensor, out)


def _select(visit: _Visit, q: Tensor, weights: Tensor) -> None:
    """Lists the indexer's picks. The model scales the weights by a positive constant, which changes no ranking."""
    table, shape, lists = visit.listing.table, visit.listing.geometry, visit.listing.lists
    picks = select_entries(
        q,
        weights,
        visit.state.compressors[1].pool,
        table,
        lists.slots,
        lists.visible,
        max_entries=visit.step._room.length // shape.ratio,
        k=visit.listing.most_entries,
        key_scales=visit.state.compressors[1].scales,
        requests=visit.step._room.sequences,
        pipeline=visit.backend,
    )
    base = len(table) * shape.ring
    visit.launch(
        Translate(
            picks,
            table,
            lists.positions,
            lists.offsets,
            lists.slots,
            None,
            lists.indices,
            base,
            shape.capacity,
            shape.window,
        ),
    )


def _keep(visit: _Visit, kv: Tensor, compressors: tuple[Compressor, ...]) -> None:
    (offsets, _, slots), lists = visit.listing.sequences, visit.listing.lists
    most = min(visit.step._room.tokens_each, visit.listing.geometry.ring)
    gates = tuple(each.gates for each in compressors)
    with visit.step._writing(visit.layer.layer_idx):
        visit.launch(WindowWrite(kv, lists.positions, offsets, slots, visit.state.ring, most))
        if gates:
            visit.launch(StateUpdate(gates, lists.write_plan, slots))
