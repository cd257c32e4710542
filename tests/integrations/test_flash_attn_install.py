"""`install()`: the import system, package metadata, and the libraries that look for FlashAttention."""

import importlib
import importlib.metadata
import importlib.util
import subprocess
import sys

import pytest

import rapt
from rapt.integrations import flash_attn as fa2
from rapt.integrations import flash_attn_3 as fa3

NAMES = ("flash_attn", "flash_attn_2_cuda", "flash_attn_3", "flash_attn_interface")
pytestmark = pytest.mark.skipif(any(map(importlib.util.find_spec, NAMES)), reason="FlashAttention is installed")


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder of installed packages. Nothing that `install` does outlasts the test."""
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr("rapt.integrations._flash.stand_in.refresh_importers", lambda package: None)
    monkeypatch.syspath_prepend(tmp_path)

    def add(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        importlib.invalidate_caches()

    yield add
    for name in [name for name in sys.modules if name.partition(".")[0] in NAMES]:
        del sys.modules[name]
    for name in ("cute", "losses"):
        vars(fa2).pop(name, None)
        sys.modules.pop(f"{fa2.__name__}.{name}", None)


REAL_2 = {
    "flash_attn/__init__.py": "__version__ = '2.5.0'",
    "flash_attn/bert_padding.py": "",
    "flash_attn/losses/__init__.py": "from flash_attn import flash_attn_func",
    "flash_attn-2.5.0.dist-info/METADATA": "Name: flash_attn\nVersion: 2.5.0",
}


def test_version_2_and_its_modules(site):
    assert fa2.install() and fa2.install()
    assert importlib.util.find_spec("flash_attn").origin == fa2.__file__
    for module in ("", ".flash_attn_interface", ".bert_padding", ".layers.rotary", ".ops.triton.rotary"):
        found = importlib.import_module(f"flash_attn{module}")
        assert found is sys.modules[fa2.__name__ + module] and found.__spec__.name == fa2.__name__ + module
    assert importlib.metadata.version("flash-attn") == importlib.metadata.version("flash_attn") == fa2.__version__
    assert importlib.metadata.packages_distributions()["flash_attn"] == ["flash_attn"]
    assert importlib.metadata.entry_points(group="console_scripts") and not [*importlib.metadata.distributions(path=[])]
    for missing in ("flash_attn.cute", "flash_attn.ops.triton.cross_entropy", "flash_attn_interface"):
        with pytest.raises(ModuleNotFoundError, match=f"'{missing}'"):
            importlib.import_module(missing)
    with pytest.raises(importlib.metadata.PackageNotFoundError):
        importlib.metadata.version("flash-attn-3")
    with pytest.raises(rapt.UnsupportedError, match="compiled extension"):
        importlib.import_module("flash_attn_2_cuda").varlen_bwd()


def test_version_3_under_both_its_names(site):
    assert fa3.install()
    import flash_attn_3.flash_attn_interface
    import flash_attn_interface

    assert flash_attn_3 is fa3 and flash_attn_interface is flash_attn_3.flash_attn_interface
    assert flash_attn_interface.flash_attn_func is fa3.flash_attn_func
    assert importlib.metadata.version("flash-attn-3") == fa3.__version__
    assert importlib.util.find_spec("flash_attn") is None


def test_an_installed_flash_attention_is_left_alone(site):
    site(REAL_2 | {"flash_attn_interface.py": "real = True"})
    assert not fa2.install() and not fa3.install()
    assert importlib.import_module("flash_attn").__version__ == importlib.metadata.version("flash_attn") == "2.5.0"
    assert importlib.import_module("flash_attn_interface").real
    assert not fa2.install()
    with pytest.raises(RuntimeError, match="already been imported"):
        fa2.install(override=True)
    assert importlib.util.find_spec("flash_attn_2_cuda") is None


def test_override_shadows_only_what_rapt_has(site):
    site(REAL_2)
    assert fa2.install(override=True)
    assert importlib.import_module("flash_attn.bert_padding").__name__.startswith("rapt.")
    assert importlib.import_module("flash_attn.losses").flash_attn_func is fa2.flash_attn_func
    assert importlib.metadata.version("flash_attn") == fa2.__version__


@pytest.mark.parametrize("order", ["before", "after", "from"])
def test_version_4_shares_the_package(site, order):
    site({"flash_attn/cute/__init__.py": "from .interface import real", "flash_attn/cute/interface.py": "real = 4"})
    if order == "before":
        importlib.import_module("flash_attn.cute")
    assert fa2.install()
    if order == "from":
        exec("from flash_attn import cute", {})
    import flash_attn.cute

    assert flash_attn is fa2 and flash_attn.cute.real == 4
    assert flash_attn.cute.interface.__name__ == "flash_attn.cute.interface"


INSTALL = """
from rapt.integrations import flash_attn, flash_attn_3
assert flash_attn.install() and flash_attn_3.install()
"""

# transformers wants a GPU as well, and 16-bit weights.
TRANSFORMERS = """
import torch
from transformers.utils import import_utils as checks
checks.is_torch_cuda_available = lambda: True
torch.cuda.get_device_capability = lambda *_: (9, 0)
from transformers import LlamaConfig, LlamaForCausalLM
probes += [checks.is_flash_attn_2_available, checks.is_flash_attn_3_available]
probes += [lambda: checks.is_flash_attn_greater_or_equal("2.7")]
"""
RUN_TRANSFORMERS = """
import rapt
assert not checks.is_flash_attn_4_available()
ran, attend = [], rapt.varlen_attention
rapt.varlen_attention = lambda *a, **k: ran.append(1) or attend(*a, **k)
sizes = dict(vocab_size=50, hidden_size=32, intermediate_size=32, num_attention_heads=4, num_key_value_heads=2)
ids, mask = torch.randint(50, (2, 9)), torch.arange(9) >= torch.tensor([[0], [4]])
results = []
for name in ("eager", "flash_attention_2", "flash_attention_3"):
    torch.manual_seed(0)
    config = LlamaConfig(**sizes, num_hidden_layers=1, initializer_range=0.3)
    model = LlamaForCausalLM._from_config(config, attn_implementation=name, dtype=torch.float16)
    logits = model(ids, attention_mask=mask).logits[mask]
    results.append((logits, torch.autograd.grad(logits.mean(), model.model.layers[0].self_attn.k_proj.weight)[0] * 100))
    torch.testing.assert_close(results[-1], results[0], atol=0.03, rtol=0)
assert len(ran) == 2
"""

DIFFUSERS = """
from diffusers import utils
from diffusers.models import attention_dispatch as dispatch
probes += [utils.is_flash_attn_available, utils.is_flash_attn_3_available]
probes += [lambda: utils.is_flash_attn_version(">=", "2.7")]
"""
RUN_DIFFUSERS = """
q, k, v = torch.randn(3, 2, 9, 4, 16)
mask = torch.arange(9) < torch.tensor([[9], [4]])
for name, masked in (("flash", False), ("flash_varlen", True), ("_flash_varlen_3", True)):
    expected = dispatch.dispatch_attention_fn(q, k, v, mask[:, None, None] if masked else None)
    with dispatch.attention_backend(name):
        torch.testing.assert_close(dispatch.dispatch_attention_fn(q, k, v, mask if masked else None), expected)

class Passes(torch.autograd.Function):  # as its context parallelism uses them
    forward = staticmethod(dispatch._flash_attention_forward_op)
    backward = staticmethod(lambda ctx, grad: dispatch._flash_attention_backward_op(ctx, grad))

leaves = [x.clone().requires_grad_() for x in (q, k, v)]
outs = Passes.apply(*leaves), dispatch.dispatch_attention_fn(*leaves)
torch.testing.assert_close(*((out, *torch.autograd.grad(out, leaves, q)) for out in outs))
"""


@pytest.mark.parametrize("installed_first", [True, False])
def test_transformers_and_diffusers_find_and_run_it(installed_first):
    """In one process, since their imports take most of the time."""
    imports, runs = "probes = []" + TRANSFORMERS, RUN_TRANSFORMERS
    if importlib.util.find_spec("diffusers"):
        imports, runs = imports + DIFFUSERS, runs + RUN_DIFFUSERS
    start = INSTALL + imports if installed_first else f"{imports}\nassert not any(p() for p in probes)\n{INSTALL}"
    program = f"{start}\nassert all(p() for p in probes)\n{runs}"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
