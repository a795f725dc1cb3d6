"""FSDP2 moves a frozen subclass to the device, or finds it there.

Shows on 2 ranks: from cpu: requires_grad=True
Shows on 2 ranks: from sim: requires_grad=False
"""

import torch.distributed as dist
from _ranks import join
from torch.distributed.fsdp import fully_shard

from fsdp_conformance.models.quantised import Frozen

join("sim")
for start in ("cpu", "sim"):
    layer = fully_shard(Frozen(4, plain=False).to(start))
    print(f"from {start}: requires_grad={layer.weight.requires_grad}")
dist.destroy_process_group()
