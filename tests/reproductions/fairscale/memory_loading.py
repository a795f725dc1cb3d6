"""A whole state is loaded into a model of four units.

Shows on 2 ranks: 4 of 4 units are gathered while the first is loaded
"""

from _setup import fsdp
from torch import nn

layers = [nn.Linear(4, 4) for _ in range(4)]
state = {name: each.clone() for name, each in nn.Sequential(*layers).state_dict().items()}
model = fsdp(nn.Sequential(*map(fsdp, layers)))


def count(*_):
    gathered = sum(layer.weight.untyped_storage().size() > 0 for layer in layers)
    print(f"{gathered} of 4 units are gathered while the first is loaded")


layers[0].register_load_state_dict_pre_hook(count)
model.load_state_dict(state)
