"""What FSDP2's adapter refuses, asked of the library itself.

The simulator gives the device, and a backend that has no CPU collectives, as NCCL has none.
Shows on 2 ranks with torch <2.16: in fp16 a custom reduction is asked for the mean: False
Shows on 2 ranks: clipping offloaded gradients: No backend type associated with device type cpu
Shows on 2 ranks: unscaling offloaded gradients: No backend type associated with device type cpu
"""

import torch
import torch.distributed as dist
from _ranks import join, size
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

join("sim")
mesh = init_device_mesh("sim", (size,))


class Reduction:
    def allocate(self, size, *, dtype, device):
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor, input_tensor, group, op, async_op=False):
        print(f"in fp16 a custom reduction is asked for the mean: {op == dist.ReduceOp.AVG}")


model = fully_shard(nn.Linear(2, 2), mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.float16))
model.set_custom_reduce_scatter(Reduction())
model(torch.ones(2, device="sim")).sum().backward()

model = fully_shard(nn.Linear(2, 2), mesh=mesh, offload_policy=CPUOffloadPolicy())
model(torch.ones(2, device="sim")).sum().backward()
scaler = torch.amp.GradScaler("sim")
scaler.scale(torch.ones(1, device="sim"))
for what, action in {
    "clipping": lambda: nn.utils.clip_grad_norm_(model.parameters(), 1.0),
    "unscaling": lambda: scaler.unscale_(torch.optim.SGD(model.parameters())),
}.items():
    try:
        action()
    except RuntimeError as error:
        print(f"{what} offloaded gradients: {error}")
dist.barrier()
dist.destroy_process_group()
