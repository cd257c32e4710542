"""The backward kernels compile for each supported GPU and fit it. `test_offline.py` says how cases are chosen."""

import pytest
from test_offline import check_named, compile_and_check, find, names_of

pytestmark = [pytest.mark.offline, pytest.mark.training]

SAMPLE = {
    "sm90 hopper.backward": [
        "fp16 64 dense plain",
        "bf16 128 dense plain",
        "bf16 256 dense plain",
        "bf16 128 varlen window+softcap",
        "bf16 128 dense deterministic",
        "bf16 128 dense dropout",
        "bf16 192/128 varlen plain",
        "fp16 192/128 dense deterministic",
        "bf16 192/128 dense dropout",
    ],
    "sm90 hopper.sparse_backward": ["bf16 576/512 ragged-lists softcap", "fp16 512 lists deterministic"],
    "sm90 hopper.backward_d512": ["bf16 512 varlen window+softcap"],
    "sm80 portable.backward": ["bf16 128 dense dropout"],
    "sm86 portable.backward": ["bf16 128 padded everything", "bf16 512 dense plain"],
    "sm90 portable.backward": ["bf16 256 dense plain", "bf16 192/128 varlen plain"],
    "sm100 portable.backward": ["bf16 128 dense plain", "bf16 256 dense plain"],
    "sm120 portable.backward": ["bf16 128 dense plain"],
    "gfx942 portable.backward": ["bf16 128 varlen window+softcap", "bf16 512 dense plain"],
    "gfx950 portable.backward": ["bf16 128 dense deterministic"],
    "gfx1250 portable.backward": ["bf16 128 dense plain"],
    "sm120 portable.sparse_backward": ["bf16 512 lists plain"],
}


@pytest.mark.parametrize("name", names_of(SAMPLE))
def test_hard_variants_compile_and_fit(name):
    check_named(name)


@pytest.mark.parametrize("point", ["dense plain", "varlen window+softcap", "dense dropout"])
def test_hopper_products_overlap(point):
    """Short of registers, ptxas may wait after each of a product's instructions, with nothing spilled."""
    (launch,) = compile_and_check(find(f"sm90 hopper.backward bf16 128 {point}"))
    sass = launch.cuobjdump("-sass")
    assert 0 < sass.count("WARPGROUP.DEPBAR") < sass.count("HGMMA") / 2
