"""A wrapper's state: the planned step, and the Rapt plans that its runs have needed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import rapt
from rapt.integrations._autocast import without_autocast
from rapt.integrations._flashinfer.lse import LseRequest
from rapt.integrations._flashinfer.metadata import Checked, Csr, GraphBuffers, Requests
from rapt.integrations._flashinfer.settings import PagedCache, Scores, Shapes
from rapt.integrations._flashinfer.state import RunnerState
from rapt.integrations._fp8 import has_fp8_products, output_for
from rapt.integrations._refusals import refuse
from rapt.integrations._scalars import count, number
from rapt.problem.cache import Scale
from rapt.problem.call import Storage, describe_storage
from rapt.problem.errors import UnsupportedError
from rapt.problem.hardware import is_capturing
from rapt.problem.tensors import FLOAT_DTYPES, FP8_CACHES, check_tensor
from rapt.problem.tracing import is_traced

Scales = tuple[Scale | None, Scale | None, Scale | None]  # of q, k and v


class _Step(NamedTuple):
    requests: Requests
    tokens: int  # that prefill's requests own
    shapes: Shapes
    scores: Scores
    mask_mod: Callable[..., Any] | None


class _Key(NamedTuple):
    """All that a Rapt plan is tied to, besides the metadata."""

    rows: int
    shapes: Shapes
    scores: Scores
    storage: Storage


class Runner(RunnerState):
    """Rapt plans at a step's first `run`, since the tensors' alignment and that call's scales bear on the plan."""

    def __init__(
        self,
        workspace: Tensor,
        layout: str,
        graphed: bool,
        buffers: dict[str, Tensor | None],
        max_pages: int | None,
        max_tokens: int | None = None,
    ) -> None:
        super().__init__(workspace, layout)
        if max_pages is not None:
            max_pages = count("max_pages", max_pages, least=1)
        if max_tokens is not None:
            max_tokens = count("max_total_num_rows", max_tokens, least=1)
        if not graphed:
            refuse("only a wrapper with use_cuda_graph=True has such a limit", max_total_num_rows=max_tokens)
            refuse("only a wrapper with use_cuda_graph=True has a table of fixed width", max_pages=max_pages)
        self.buffers = GraphBuffers(buffers, self.device, max_pages, max_tokens) if graphed else None
        self._plans: dict[_Key, rapt.PagedPlan] = {}
        self._used: set[_Key] = set()  # since the last `plan`
        self._captured: set[_Key] = set()
        self._retired: list[object] = []  # earlier steps' memory, which graphs still read and write

    def plan(
        self, csr: Csr, checked: Checked, shapes: Shapes, scores: Scores, mask_mod: Callable[..., Any] | None = None
    ) -> None:
        self._prepare(shapes, scores)
        if self.buffers is None:
            requests = checked.requests.to(self.device)
            if self._captured:
                self._retired.append((self._step, self._plans))
            self._plans, self._captured = {}, set()
        else:
            requests = self.buffers.fill(csr, checked, shapes.page_size)
            # A graph replays `run` alone, so its work lists are brought up to date here.
            kept = self._captured | {key for key in self._used if key.rows >= checked.tokens}
            self._plans = {key: plan for key, plan in self._plans.items() if key in kept}
            for plan in self._plans.values():
                plan.refresh()
        self._used = set()
        self._step = _Step(requests, checked.tokens, shapes, scores, mask_mod)

    def rescore(self, causal: bool | None, *options: Any) -> None:
        """Decode's `forward` has no `causal`, and keeps the plan's."""
        super().rescore(self._planned_step().scores.causal if causal is None else causal, *options)

    @without_autocast
    def run(
        self,
        q: Tensor,
        cache: PagedCache,
        scales: Scales,
        out: Tensor | None,
        lse: LseRequest,
        window_left: int | None,
        sinks: Tensor | None,
        tokens_each: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """`tokens_each` is decode's q_len_per_req, which by default follows from q."""
        step = self._planned_step()
        k_cache, v_cache = step.shapes.check_layer(q, cache, self._layout, self.device)
        if step.requests.q_offsets is None:
            tokens_each = _tokens_each(len(q), step.tokens, tokens_each)
        elif len(q) < step.tokens:
            raise ValueError(f"q has {len(q)} tokens; it must have the {step.tokens} at which qo_indptr ends")
        lse.check(q, step.scores, sinks)
        scores, cache_scales, out_scale = _place_scales(scales, step.scores, step.shapes, self.device)
        if window_left is not None:
            scores = scores._replace(window_left=count("window_left", window_left, least=-1))

        if has_fp8_products(q, k_cache, v_cache, {"invariant": scores.invariant}):
            out = output_for(q, v_cache, out, step.shapes.out_dtype)
        else:
            q = q.to(step.shapes.out_dtype)
        arguments = {"sinks": sinks, "out": out, "return_lse": lse.is_wanted, **cache_scales}
        result = self._attend(step._replace(scores=scores), (q, k_cache, v_cache), tokens_each, arguments)
        out, natural = (result, None) if isinstance(result, Tensor) else result
        if out_scale != 1:
            out *= out_scale
        return lse.results(out, natural)

    def _attend(
        self, step: _Step, layer: tuple[Tensor, Tensor, Tensor], tokens_each: int | None, arguments: dict[str, Any]
    ) -> Tensor | tuple[Tensor, Tensor]:
        if not is_traced(layer[0]):
            out = arguments["out"]
            storage = describe_storage(*layer, out if isinstance(out, Tensor) and out.ndim else None)
            key = _Key(len(layer[0]), step.shapes, step.scores, storage)
            capturing = is_capturing(self.device)
            (self._captured if capturing else self._used).add(key)
            if key in self._plans or not capturing:
                plan = self._plans.get(key) or rapt.plan_paged(**self._description(step, tokens_each))
                result = plan.run(*layer, **arguments)
                self._plans[key] = plan
                return result
        # A plan made in a graph would not be scheduled until the graph ran, so this call schedules itself.
        q, k_cache, v_cache = layer
        return rapt.paged_attention(q, k_cache, v_cache, **self._description(step, tokens_each), **arguments)

    def _description(self, step: _Step, tokens_each: int | None) -> dict[str, Any]:
        requests, scores = step.requests, step.scores
        if tokens_each not in (None, 1):
            with torch.inference_mode(False):  # for a version counter, like the rest of the metadata
                offsets = torch.arange(step.tokens + 1, dtype=torch.int32, device=self.device) * tokens_each
            requests = requests._replace(q_offsets=offsets)
        return requests._asdict() | scores.options(self._slopes.get(step.shapes.heads), step.mask_mod)


def _tokens_each(tokens: int, requests: int, given: int | None) -> int:
    each = given or max(tokens // max(requests, 1), 1)
    if tokens != requests * each:
        needed = "the same number, at least 1," if given is None else f"q_len_per_req={given}"
        raise ValueError(f"q has {tokens} tokens; it must have {needed} for each of {requests} requests")
    return each


def _place_scales(
    scales: Scales, scores: Scores, shapes: Shapes, device: torch.device
) -> tuple[Scores, dict[str, Any], float]:
    """An FP8 cache has scales of its own. Any other's go to the softmax scale and to a factor for the output."""
    factors: list[Any] = []
    for name, scale in zip(("q_scale", "k_scale", "v_scale"), scales, strict=True):
        # Only an FP8 cache's kernels can read a scale on the device.
        if not isinstance(scale, Tensor) or (
            scale.numel() == 1 and (shapes.kv_dtype not in FP8_CACHES or scale.device != device)
        ):
            factors.append(1.0 if scale is None else number(name, scale))
        elif shapes.kv_dtype not in FP8_CACHES:
            raise UnsupportedError(
                f"{name} has shape {list(scale.shape)}; with a cache of dtype {shapes.kv_dtype} it must be one number"
            )
        elif check_tensor(name, scale, FLOAT_DTYPES).numel() not in (1, shapes.kv_heads):
            raise ValueError(f"{name} has shape {list(scale.shape)}; it must have one entry, or one for each KV head")
        else:
            factors.append(scale.flatten())
    q, k, v = factors
    if shapes.kv_dtype in FP8_CACHES:
        return scores, {"k_scale": k if scales[0] is None else q * k, "v_scale": v}, 1.0
    return scores._replace(scale=scores.scale * q * k), {}, v
