"""Gathering parameters under bf16.

Shows on 2 ranks: a master of 1.001 is gathered as 1.000 in torch.bfloat16
Shows on 2 ranks: and saved as 1.000 in torch.bfloat16
"""

from _ranks import rank
from _setup import BF16, Gain, deepspeed, engine_for, master, ones

model = Gain()
engine = engine_for(model, **BF16)
deepspeed.utils.safe_set_full_fp32_param(model.w, 1.001 * ones())
exact = master(model.w)
with deepspeed.zero.GatheredParameters(model.w):
    print(f"a master of {exact:.3f} is gathered as {model.w[0].item():.3f} in {model.w.dtype}")
state = engine._zero3_consolidated_16bit_state_dict()
if rank == 0:
    print(f"and saved as {state['w'][0].item():.3f} in {state['w'].dtype}")
