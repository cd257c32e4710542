"""The package's layers import only those above them, and `import rapt` needs no Triton."""

import ast
import importlib.util
import subprocess
import sys
from pathlib import Path

import rapt

ROOT = Path(rapt.__file__).parent
LAYERS = [
    "problem",
    "runtime",
    "reference",
    "dispatch",
    "kernels.common",
    "kernels.passes",
    "kernels.gluon",
    "kernels.portable",
    "kernels.hopper",
    "ops",
    "schedule",
    "distributed",
    "dsv4",
    "integrations",
    "bench",
    "tuning",
    "cli",
    "__main__",
]


def within(name, package):
    return f"{name}.".startswith(f"{package}.")


def layer_of(name):
    """The public names that `rapt` itself offers, and so `import rapt`, rank with `schedule`."""
    return next((layer for layer in LAYERS if within(name, f"rapt.{layer}")), "schedule")


def modules():
    return {".".join(path.relative_to(ROOT.parent).with_suffix("").parts): path for path in ROOT.rglob("*.py")}


def imports():
    """Every (module, name that it imports), those inside functions included."""
    for module, path in modules().items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((module, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                source = importlib.util.resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
                yield from ((module, f"{source}.{alias.name}") for alias in node.names)


def test_every_module_has_a_layer():
    strays = {module for module in modules() if not any(within(module, f"rapt.{layer}") for layer in LAYERS)}
    assert strays == {"rapt.__init__", "rapt.kernels.__init__"}


def test_imports_point_only_upwards():
    own = [(module, name) for module, name in imports() if within(name, "rapt")]
    assert own
    assert [pair for pair in own if LAYERS.index(layer_of(pair[1])) > LAYERS.index(layer_of(pair[0]))] == []


def test_the_kernel_families_and_the_reference_stay_apart():
    apart = {("kernels.hopper", "kernels.portable")} | {(layer, "reference") for layer in LAYERS if "kernels" in layer}
    own = [(module, name) for module, name in imports() if within(name, "rapt")]
    assert [(module, name) for module, name in own if (layer_of(module), layer_of(name)) in apart] == []


def test_the_upper_layers_use_no_triton():
    users = {layer_of(module) for module, name in imports() if within(name, "triton")}
    assert users and not users & {"problem", "reference", "dispatch"}


def test_import_loads_nothing_heavy_and_the_cpu_needs_no_triton():
    program = """
import sys
import torch

before = set(sys.modules)
import rapt

loaded = {"triton", "transformers", "typer", "matplotlib"} & (set(sys.modules) - before)
assert not loaded, loaded

sys.modules["triton"] = None  # importing it now fails, as if it were not installed
x = torch.ones(1, 3, 2, 8)
assert rapt.attention(x, x, x, causal=True).allclose(x)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
