"""`rapt explain`: which pipeline a call would run on, and why not the others."""

import typer

import rapt
from rapt.bench.inputs import make_inputs
from rapt.cli import shape_flags as flags
from rapt.cli.output import bad_input_as_error, say
from rapt.problem.spec import Addressing


def explain(
    context: typer.Context,
    kind: flags.Kind = Addressing.DENSE,
    kv_lens: flags.KvLens = "4k",
    q_lens: flags.QLens = None,
    batch: flags.Batch = 1,
    heads: flags.Heads = 32,
    kv_heads: flags.KvHeads = None,
    dim: flags.Dim = 128,
    v_dim: flags.VDim = None,
    dtype: flags.Dtype = "bf16",
    fp8_cache: flags.Fp8Cache = False,
    latent: flags.Latent = False,
    page_size: flags.PageSize = None,
    causal: flags.Causal = None,
    window: flags.Window = None,
    softcap: flags.Softcap = None,
    bias: flags.Bias = False,
    dropout: flags.Dropout = None,
    deterministic: flags.Deterministic = False,
    invariant: flags.Invariant = False,
    pipeline: flags.Pipeline = None,
    target: flags.Target = None,
) -> None:
    """Say which pipeline a shape would run on, why not the others, and its workspace. Runs nothing."""
    with bad_input_as_error():
        shape = flags.shape_from_flags(kind, context.params)
        arch = flags.target_hardware(target).arch
        function, arguments, options = make_inputs(shape, "meta").public_call()
        options |= {"dropout_p": dropout or 0.0, "deterministic": deterministic, "invariant": invariant}
        explanation = rapt.explain(function, *arguments, **options, pipeline=pipeline, target=arch)
    say(f"{shape.describe()}; on {arch}\n")
    say(str(explanation))
