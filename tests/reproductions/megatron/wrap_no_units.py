"""Full sharding where no module is a unit, as under the default `fsdp_unit_modules=None`.

Shows on 2 ranks: ZeroDivisionError
"""

from _setup import finish, printing_errors, shard
from torch import nn

with printing_errors():
    shard(nn.Linear(4, 4), None)
finish()
