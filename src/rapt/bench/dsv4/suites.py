"""The cases, at the dimensions of the Flash and Pro models."""

from collections.abc import Iterator
from itertools import product

from rapt.bench.cases import Case
from rapt.bench.dsv4.fp8_decode import Fp8Decode
from rapt.bench.dsv4.indexer import Scores, TopK
from rapt.bench.dsv4.layer import LayerStep
from rapt.bench.dsv4.layer_training import LayerTraining
from rapt.bench.dsv4.sparse import Sparse
from rapt.bench.dsv4.sparse_backward import SparseBackward
from rapt.bench.dsv4.writes import StateUpdate, Translation, WindowWrite

K = 1024
# Heads, and a token's rows: the window's 128 and the indexer's picks.
FLASH, PRO = (64, 128 + 512), (128, 128 + 1024)
V32 = 128, 2 * K  # its rows have 576 columns


def dsv4_cases() -> Iterator[Case]:
    sparse = {
        "decode-flash-128": Sparse(128, *FLASH, 2048 * K),
        "decode-pro-256": Sparse(256, *PRO, 2048 * K),
        "prefill-flash-4k": Sparse(4 * K, *FLASH, 16 * K),
        "prefill-pro-4k": Sparse(4 * K, *PRO, 16 * K),
        "decode-flash-1": Sparse(1, *FLASH, 256 * K),
        "decode-flash-8": Sparse(8, *FLASH, 2048 * K),
        "decode-pro-1": Sparse(1, *PRO, 256 * K),
        "decode-pro-8": Sparse(8, *PRO, 2048 * K),
        "ragged-177-48heads": Sparse(177, 48, 777, 100_003, ragged=True),
        "latent-128": Sparse(128, 128, 2 * K, 1024 * K, dim=576),
        "prefill-v32-4k": Sparse(4 * K, *V32, 16 * K, dim=576),
        "prefill-v32-4k-64heads": Sparse(4 * K, 64, V32[1], 16 * K, dim=576),
    }
    for tokens in (8, 128, 256):
        sparse[f"fp8-flash-{tokens}"] = Fp8Decode(tokens, *FLASH, 2048 * K)
        sparse[f"fp8-pro-{tokens}"] = Fp8Decode(tokens, *PRO, 2048 * K)
        sparse[f"fp8-v32-{tokens}"] = Fp8Decode(tokens, *V32, 1024 * K, dim=576, kv_format="dsv32")
    yield from (shape.case("dsv4-sparse", label) for label, shape in sparse.items())

    backward = {
        "flash-4k": SparseBackward(4 * K, *FLASH, 16 * K),
        "flash-4k-deterministic": SparseBackward(4 * K, *FLASH, 16 * K, deterministic=True),
        "pro-4k": SparseBackward(4 * K, *PRO, 16 * K),
        "v32-4k": SparseBackward(4 * K, *V32, 16 * K, dim=576),
    }
    yield from (shape.case("dsv4-sparse-backward", label) for label, shape in backward.items())

    top_k = {
        "64x256k": TopK(64, 256 * K, K),
        "64x16k": TopK(64, 16 * K, K),
        "1x256k": TopK(1, 256 * K, 512),
        "1024x5000": TopK(K, 5000, 512),
        "64x1000-of-256k": TopK(64, 1000, 512, spare_columns=256 * K - 1000),
        "64x256k-sorted": TopK(64, 256 * K, K, values="sorted"),
        "64x256k-ties": TopK(64, 256 * K, K, values="ties"),
    }
    yield from (shape.case("dsv4-top-k", label) for label, shape in top_k.items())

    scores = {
        "decode-1x256k": Scores(1, 1, 256 * K),
        "decode-64x16k": Scores(64, 1, 16 * K),
        "decode-64x1k-of-256k": Scores(64, 1, K, spare_entries=255 * K),
        "speculative-32x16k": Scores(32, 2, 16 * K),
        "prefill-2k-at-16k": Scores(1, 2 * K, 16 * K),
    }
    yield from (shape.case("dsv4-scores", label) for label, shape in scores.items())

    for tokens, topk in ((256, 2 * K), (4 * K, 2 * K), (1, 16), (1, 512), (8, 512), (48, K), (64, K), (128, 512)):
        yield Translation(tokens, topk).case("dsv4-translate", f"{tokens}x{topk}")

    rings = {
        "window-decode-1": WindowWrite(1, 1),
        "window-drafts-256": WindowWrite(256, 4),
        "window-prefill-32": WindowWrite(32, 512),
        "csa-decode-1": StateUpdate(1, 1, ratio=4, overlap=True),
        "csa-drafts-256": StateUpdate(256, 4, ratio=4, overlap=True),
        "hca-prefill-32": StateUpdate(32, 131, ratio=128, overlap=False),
    }
    yield from (shape.case("dsv4-rings", label) for label, shape in rings.items())

    for kind, (label, context) in product(("sliding", "csa", "hca"), {"4k": 4 * K, "64k": 64 * K, "1m": K * K}.items()):
        yield LayerStep(kind, 1, context).case("dsv4-layer", f"{kind}-1x{label}")
    for kind in ("csa", "hca"):
        yield LayerStep(kind, 32, 64 * K).case("dsv4-layer", f"{kind}-32x64k")
        yield LayerStep(kind, 1, 4 * K, spare_length=1020 * K).case("dsv4-layer", f"{kind}-1x4k-of-1m")

    # transformers' scores take memory in proportion to the square of the tokens: 43 GB a copy at 16K.
    for kind, length in (("sliding", 4), ("hca", 4), ("csa", 4), ("csa", 16)):
        yield LayerTraining(kind, length * K).case("dsv4-training", f"{kind}-{length}k")
