"""`flash_attn.layers.rotary`. Tables are [positions, rotary_dim / 2], and later columns of a head are not rotated."""

import torch
from torch import Tensor

from rapt.integrations._flash.unpaged import split_qkv
from rapt.integrations.flash_attn.ops.triton.rotary import apply_rotary


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turns each pair (a, b) into (-b, a)."""
    shape, axis = ((-1, 2), -1) if interleaved else ((2, -1), -2)
    a, b = x.unflatten(-1, shape).unbind(axis)
    return torch.stack((-b, a), axis).flatten(-2)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """`apply_rotary_emb` by PyTorch's operators, with tables of [tokens, pairs] or [batch, tokens, pairs]."""
    cos, sin = (torch.stack((t, t), -1 if interleaved else -2).flatten(-2).unsqueeze(-2) for t in (cos, sin))
    turning, rest = x.split((cos.shape[-1], x.shape[-1] - cos.shape[-1]), -1)
    return torch.cat((turning * cos + rotate_half(turning, interleaved) * sin, rest), -1)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotates [batch, tokens, heads, dim], or with cu_seqlens [tokens, heads, dim]."""
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotates q and k in place. Axis 2 is q, k and v, or num_heads_q query heads, then key heads and value heads."""
    q, k, v = _sliced(qkv, split_qkv(qkv, num_heads_q if qkv.ndim == 4 else None))
    q = apply_rotary_emb(q, cos, sin, interleaved, True, seqlen_offsets)
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    return _joined(qkv, (q, apply_rotary_emb(k, cos_k, sin_k, interleaved, True, seqlen_offsets), v))


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Rotates k in place, in [batch, tokens, 2, heads, dim]."""
    if kv.ndim != 5 or kv.shape[2] != 2:
        raise ValueError(f"kv has shape {list(kv.shape)}; it must be [batch, tokens, 2, heads, dim]")
    return _joined(kv, (apply_rotary_emb(kv[:, :, 0], cos, sin, interleaved, True, seqlen_offsets), kv[:, :, 1]))


def _sliced(qkv: Tensor, parts: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """The same views, each made by itself: a compiler cannot write to one of several that were made together."""
    if qkv.ndim == 5:
        return qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2]
    heads, kv_heads = parts[0].shape[2], parts[1].shape[2]
    return qkv[:, :, :heads], qkv[:, :, heads:-kv_heads], qkv[:, :, -kv_heads:]


def _joined(whole: Tensor, parts: tuple[Tensor, ...]) -> Tensor:
    """`whole` already holds the values, but only the parts have their history."""
    if not parts[0].requires_grad or not torch.is_grad_enabled():
        return whole
    return torch.stack(parts, 2) if whole.ndim == 5 else torch.cat(parts, 2)


class RotaryEmbedding(torch.nn.Module):
    """Makes the tables and applies them. `scale_base` turns on XPos. Subclasses rely on the private names."""

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", None if scale_base is None else self._compute_scale(device), persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Tensor | None = None
        self._sin_cached: Tensor | None = None
        self._cos_k_cached: Tensor | None = None
        self._sin_k_cached: Tensor | None = None

    def _pair_fractions(self, device: torch.device | str | None) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return (self.base ** self._pair_fractions(device)).reciprocal()

    def _compute_scale(self, device: torch.device | str | None) -> Tensor:
        return (self._pair_fractions(device) + 0.4) / 1.4

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        old = self._cos_cached
        if old is not None and seqlen <= self._seq_len_cached and (old.device, old.dtype) == (device, dtype):
            if not self.training or torch.compiler.is_compiling() or not old.is_inference():
                return
        # A model that was cast to 16 bits has rounded its buffers, which would shift the angles of late positions.
        inv_freq = self.inv_freq if self.inv_freq.dtype == torch.float32 else self._compute_inv_freq(device)
        position = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        angles = position * inv_freq.to(device)
        cos, sin = angles.cos(), angles.sin()
        if self.scale is not None and self.scale_base is not None:
            scale = self.scale if self.scale.dtype == torch.float32 else self._compute_scale(device)
            decay = scale.to(device) ** ((position - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (cos / decay).to(dtype), (sin / decay).to(dtype)
            cos, sin = cos * decay, sin * decay
        self._seq_len_cached, self._cos_cached, self._sin_cached = seqlen, cos.to(dtype), sin.to(dtype)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Rotates qkv in place, or q and kv. With a tensor of offsets, only `max_seqlen` lengthens the tables."""
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, device=qkv.device, dtype=qkv.dtype)
        elif not isinstance(seqlen_offset, Tensor):
            self._update_cos_sin_cache(qkv.shape[1] + seqlen_offset, device=qkv.device, dtype=qkv.dtype)
        cos, sin = self._cos_cached, self._sin_cached
        if cos is None or sin is None:
            raise ValueError("seqlen_offset is a tensor, so the first call needs max_seqlen to size the tables")
        cos_k, sin_k = self._cos_k_cached, self._sin_k_cached
        if cos_k is None or sin_k is None:
            cos_k, sin_k = cos, sin
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, cos, sin, cos_k, sin_k, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, cos, sin, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, cos_k, sin_k, self.interleaved, seqlen_offset)
