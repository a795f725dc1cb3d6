"""Loading a plain model's state, watched as its first layer is loaded.

Shows on 2 ranks: 8 of 8 layers are whole on the device
"""

from _setup import Gain, engine_for
from torch import nn


def build():
    return nn.Sequential(*(Gain() for _ in range(8)))


def count(*_):
    whole = sum(each.w.numel() == 2 and each.w.is_sim for each in model)
    print(f"{whole} of {len(model)} layers are whole on the device")


model = build()
engine = engine_for(model)
model[0].register_load_state_dict_pre_hook(count)
engine.load_module_state_dict({"module": build().state_dict()}, fetch_z3_params=True)
