"""The limits behind the adapter's refusals.

Shows on 2 ranks: masters of a bf16 model: torch.float32
Shows on 2 ranks: a scaler under bf16: None
Shows on 2 ranks: a unit's weight inside an ignored module: Parameter
Shows on 2 ranks: replicas of one rank: FSDP is enabled but the parallelism config has no dimension
"""

from _ranks import attempt
from _setup import Accelerator, AcceleratorState, start, two_layers
from accelerate import ParallelismConfig
from torch import nn

accelerator = start(2, "bf16")
model = accelerator.prepare(two_layers().bfloat16())
print(f"masters of a bf16 model: {model[0].weight.dtype}")
print(f"a scaler under bf16: {accelerator.scaler}")

inner = two_layers()
start(2, ignored_modules=[inner]).prepare(nn.Sequential(inner, nn.Linear(4, 4)))
print(f"a unit's weight inside an ignored module: {type(inner[0].weight).__name__}")

plugin, layout = start(2).state.fsdp_plugin, ParallelismConfig(dp_replicate_size=2)
AcceleratorState._reset_state(reset_partial_state=True)
attempt("replicas of one rank", lambda: Accelerator(fsdp_plugin=plugin, parallelism_config=layout))
