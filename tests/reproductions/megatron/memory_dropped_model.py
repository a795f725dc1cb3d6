"""The hooks on its parameters keep a dropped model alive.

Shows on 2 ranks: alive with its hooks: True
Shows on 2 ranks: alive without them: False
"""

import gc
import weakref

from _setup import finish, ones, shard
from torch import nn


def dropped(unhook):
    model = shard(nn.Sequential(nn.Linear(4, 4)), [nn.Linear])
    model(ones(4)).sum().backward()
    if unhook:
        for hook in model.grad_acc_hooks.values():
            hook.remove()
    return weakref.ref(model)


hooked, unhooked = dropped(False), dropped(True)
gc.collect()
print(f"alive with its hooks: {hooked() is not None}")
print(f"alive without them: {unhooked() is not None}")
finish()
