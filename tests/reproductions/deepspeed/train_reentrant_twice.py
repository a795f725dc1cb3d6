"""A module that is called twice, each time under a reentrant checkpoint, and fills the bucket.

Shows on 2 ranks: backward raised: 'NoneType' object has no attribute 'numel'
"""

from _setup import Gain, engine_for, ones
from torch import nn
from torch.utils.checkpoint import checkpoint


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = Gain()

    def forward(self, x):
        for _ in range(2):
            x = checkpoint(self.gain, x, use_reentrant=True)
        return x


engine = engine_for(Twice(), zero={"reduce_bucket_size": 2})
try:
    engine.backward(engine(ones(requires_grad=True)).sum())
except AttributeError as error:
    print(f"backward raised: {error}")
