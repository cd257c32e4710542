"""The `torch` back end's attention pipelines."""

from rapt.pipelines.pipeline import Pipeline, Rule
from rapt.reference.attention import attend
from rapt.reference.backward import differentiate

NOT_ON_A_GPU = Rule(
    lambda problem, hardware: not hardware.is_gpu,
    'is far slower than the kernels, so on a GPU it runs only when asked for with pipeline="torch"',
)

# It takes every problem, and needs no config, scratch or work list.
FORWARD = Pipeline(
    "torch.forward",
    rules=(),
    configure=lambda problem, hardware: None,
    lay_out=lambda problem, config, workspace: None,
    schedule=lambda problem, config, scratch, lengths: None,
    launch=lambda problem, config, scratch, operands: attend(problem, operands),
    preferences=(NOT_ON_A_GPU,),
)
BACKWARD = FORWARD._replace(
    name="torch.backward", launch=lambda problem, config, scratch, operands: differentiate(problem, operands)
)
