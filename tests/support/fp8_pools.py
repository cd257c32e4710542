"""DeepSeek's FP8 row formats, packed and unpacked without Rapt's code, and sparse calls over such pools."""

import sparse_calls
import torch
from torch.nn.functional import pad

import rapt

FP8, BYTE = torch.float8_e4m3fn, torch.uint8
DIMS = {"dsv32": 576, "dsv4": 512}
ROW_BYTES = {"dsv32": 656, "dsv4": 584}
GROUPS = {"dsv32": 128, "dsv4": 64}


def quantise(rows, kv_format, powers_of_two=True):
    """The e4m3 groups, their scales, and the bf16 columns."""
    groups = rows[:, :-64].double().unflatten(1, (-1, GROUPS[kv_format]))
    scales = groups.abs().amax(2).clamp(min=1e-4) / 448
    scales = scales.log2().ceil().exp2() if powers_of_two else scales.float().double()
    return (groups / scales[..., None]).float().to(FP8), scales.float(), rows[:, -64:].bfloat16().contiguous()


def dequantise(groups, scales, rope):
    return torch.cat(((groups.float() * scales[..., None]).flatten(1), rope.float()), 1)


def pack(groups, scales, rope, kv_format, page_size, padding=0, unused=None):
    """Every bit is set in the padding after each page and in the unused rows, which makes all their fields NaN."""
    values, rope = groups.view(BYTE).flatten(1), rope.view(BYTE)
    if kv_format == "dsv32":
        parts = [torch.cat((values, scales.view(BYTE), rope), 1)]
    else:
        parts = [torch.cat((values, rope), 1), pad(scales.log2().round() + 127, (0, 1)).to(BYTE)]
    parts = [part if unused is None else part.masked_fill(unused[:, None], 255) for part in parts]
    pages = torch.cat([part.unflatten(0, (-1, page_size)).flatten(1) for part in parts], 1)
    return pad(pages, (0, padding), value=255)[:, : pages.shape[1]].unflatten(1, (page_size, -1))


def pool_of(rows, kv_format, page_size, padding=0, powers_of_two=True):
    """A pool, and the rows that it stands for. A row of NaN is unused."""
    parts = quantise(rows, kv_format, powers_of_two)
    return pack(*parts, kv_format, page_size, padding, rows.isnan().any(1)), dequantise(*parts).to(rows.dtype)


def random_call(lengths, device, kv_format, *, page_size=4, padding=0, extra=None, powers_of_two=True, **sizes):
    """A call over pools, and the same over their rows. `extra` is extra_kv's page size, or "plain".

    Each group of 64 columns has its own magnitude, so that a scale from the wrong place shows.
    """
    sizes = {"dtype": torch.bfloat16, "extra_rows": None if extra is None else 24} | sizes
    plain = sparse_calls.random_call(lengths, device, dim=DIMS[kv_format], **sizes)
    changes = {"kv_format": kv_format}
    for name, size in (("kv", page_size), ("extra_kv", extra)):
        if size not in (None, "plain"):
            rows = plain.arguments[name]
            gains = torch.randint(-3, 2, (len(rows), rows.shape[1] // 64, 1), device=device).float().exp2()
            rows = (rows.unflatten(1, (-1, 64)) * gains).flatten(1).to(rows.dtype)
            changes[name], plain.arguments[name] = pool_of(rows, kv_format, size, padding, powers_of_two)
    return plain.replace(**changes), plain


def check(backend, calls, **options):
    packed, plain = (call.replace(**options) for call in calls)
    out, lse = sparse_calls.run(backend, packed)
    sparse_calls.assert_right(plain, out, lse)
    return out, lse


def attend(call, pipeline=None, **options):
    return rapt.sparse_attention(**call.arguments | options, pipeline=pipeline, return_lse=True)
