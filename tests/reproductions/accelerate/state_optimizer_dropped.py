"""On FSDP1, `load_state` from a sharded checkpoint gives a new optimizer no state.

Shows on 2 ranks: SHARDED_STATE_DICT: state for 4 parameters saved, for 0 loaded
Shows on 2 ranks: FULL_STATE_DICT: state for 4 parameters saved, for 4 loaded
"""

import torch
from _ranks import STORE
from _setup import start, step, two_layers


def prepared(kind):
    accelerator, model = start(1, by_class=None, state_dict_type=kind), two_layers()
    return accelerator, *accelerator.prepare(model, torch.optim.Adam(model.parameters()))


def with_state(optimizer):
    count = torch.tensor(float(len(optimizer.state)), device="sim")
    torch.distributed.all_reduce(count)
    return int(count)


for kind in ("SHARDED_STATE_DICT", "FULL_STATE_DICT"):
    accelerator, model, optimizer = prepared(kind)
    step(accelerator, model, optimizer)
    accelerator.save_state(f"{STORE}-{kind}")
    accelerator, model, resumed = prepared(kind)
    accelerator.load_state(f"{STORE}-{kind}")
    print(f"{kind}: state for {with_state(optimizer)} parameters saved, ", end="")
    print(f"for {with_state(resumed)} loaded")
