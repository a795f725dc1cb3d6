"""A dtype for buffers, without and with a low precision for parameters.

Shows on 2 ranks: fp32: the buffer is torch.float32 in forward
Shows on 2 ranks: bf16: the buffer is torch.bfloat16 in forward, and torch.bfloat16 in the state
"""

import torch
from _setup import BF16, Gain, engine_for, ones


class Buffered(Gain):
    def forward(self, x):
        self.seen = self.offset.dtype
        return self.w * x


for name, config in (("fp32", {}), ("bf16", BF16)):
    model = Buffered()
    model.register_buffer("offset", torch.ones(2))
    engine = engine_for(model, data_types={"buffer_dtype": "bf16"}, **config)
    engine(ones())
    saved = engine.module_state_dict()["offset"].dtype
    print(f"{name}: the buffer is {model.seen} in forward, and {saved} in the state")
