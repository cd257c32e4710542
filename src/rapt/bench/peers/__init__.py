"""The libraries that Rapt is timed against. Each entry makes a contender from inputs, or raises with the reason."""

from collections.abc import Callable
from functools import partial

from torch.nn.attention import SDPBackend

from rapt.bench.contenders import Contender
from rapt.bench.inputs import Inputs
from rapt.bench.peers import flashinfer_paths, pytorch_paths

PEERS: dict[str, Callable[[Inputs], Contender]] = {
    "cudnn": partial(pytorch_paths.sdpa, backend=SDPBackend.CUDNN_ATTENTION),
    "sdpa-efficient": partial(pytorch_paths.sdpa, backend=SDPBackend.EFFICIENT_ATTENTION),
    "sdpa-flash": partial(pytorch_paths.sdpa, backend=SDPBackend.FLASH_ATTENTION),
    "torch-varlen": pytorch_paths.varlen,
    "sdpa": pytorch_paths.sdpa,
    "sdpa-loop": pytorch_paths.sdpa_loop,
    "flex": pytorch_paths.flex,
    "fa2": partial(flashinfer_paths.prefill, backend="fa2"),
    "fa3": partial(flashinfer_paths.prefill, backend="fa3"),
    "fi-mixed": flashinfer_paths.mixed,
    "fi-decode": flashinfer_paths.decode,
    "xqa": flashinfer_paths.xqa,
    "fi-mla-fa2": partial(flashinfer_paths.latent, backend="fa2"),
    "fi-mla-fa3": partial(flashinfer_paths.latent, backend="fa3"),
}
