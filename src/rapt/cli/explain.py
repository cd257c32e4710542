"""`rapt explain`: which pipeline a call would run on, and why not the others."""

import rapt
from rapt.bench.inputs import make_inputs
from rapt.cli.output import bad_input_as_error, say
from rapt.cli.shape_flags import Kind, KvLens, ShapeFlags, with_shape_flags
from rapt.problem.spec import Addressing


@with_shape_flags()
def explain(flags: ShapeFlags, kind: Kind = Addressing.DENSE, kv_lens: KvLens = "4k") -> None:
    """Say which pipeline a shape would run on, why not the others, and its workspace. Runs nothing."""
    with bad_input_as_error():
        shape = flags.shape(kind, kv_lens)
        arch = flags.hardware().arch
        function, arguments, options = make_inputs(shape, "meta").public_call()
        options |= {"deterministic": flags.deterministic, "invariant": flags.invariant}
        explanation = rapt.explain(function, *arguments, **options, pipeline=flags.pipeline, target=arch)
    say(f"{shape.describe()}; on {arch}\n")
    say(str(explanation))
