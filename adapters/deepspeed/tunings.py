"""DeepSpeed's settings that must change no result. Those on different parts share a name."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

SETTINGS: Mapping[str, Mapping[str, Any]] = {
    "small buckets and subgroups, without overlap": {
        "reduce_bucket_size": 16,
        "sub_group_size": 32,
        "overlap_comm": False,
    },
    "large buckets, persistent parameters and prefetching": {
        "reduce_bucket_size": 10_000,
        "stage3_param_persistence_threshold": 12,
        "stage3_prefetch_bucket_size": 200,
        "stage3_max_live_parameters": 400,
        "stage3_max_reuse_distance": 100,
    },
    "sequential gathers, separate gradients and torch's linear": {
        "stage3_allgather_sequential": True,
        "contiguous_gradients": False,
        "memory_efficient_linear": False,
    },
}
"""What each tuning changes in the config's `zero_optimization`. Sizes count elements."""
