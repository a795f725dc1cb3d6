"""The wrapper does not lead to the model's members, and a deep copy meets freed parameters.

Shows on 2 ranks: 'MegatronFSDP' object has no attribute 'head'
Shows on 2 ranks: 'MegatronFSDP' object is not subscriptable
Shows on 2 ranks: its storage was freed
"""

import copy
from collections import OrderedDict

from _setup import finish, printing_errors, shard
from torch import nn

model = shard(nn.Sequential(OrderedDict(head=nn.Linear(4, 4))), [nn.Linear])
with printing_errors():
    print(model.head)
with printing_errors():
    print(model[0])
with printing_errors():
    copy.deepcopy(model)
finish()
