"""Settings that must change no result. Those that act on different parts share a name."""

from __future__ import annotations

from collections.abc import Mapping

ARGUMENTS: Mapping[str, Mapping[str, bool]] = {
    # The library overrules the two overlaps where it shards.
    "fine-grained gathers, without overlap or bucketing": {
        "enable_fine_grained_param_gather": True,
        "overlap_grad_reduce": False,
        "overlap_param_gather": False,
        "disable_bucketing": True,
    },
    "double buffers": {
        "fsdp_double_buffer": True,
        "maxpool_double_buffer": True,
        "fsdp_db_use_persist_buf_on_alloc_fail": True,
    },
    # Last, since it raises, and a case stops at the first that fails.
    "average_in_collective": {"average_in_collective": True},
}
"""Those of `fully_shard_model`, for each tuning."""
