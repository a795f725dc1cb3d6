"""A small Fully Sharded Data Parallel. Start reading at `model.py`, then `unit.py`."""

from tinyfsdp.model import ShardedModel

__all__ = ["ShardedModel"]
__version__ = "1.0"
