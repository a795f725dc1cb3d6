"""torch's FullyShardedDataParallel."""

from __future__ import annotations

from pathlib import Path

import torch
import torch.distributed.fsdp

from fsdp_conformance.adapters._built_in import BuiltInAdapter
from fsdp_conformance.adapters.torch_like import (
    FURTHER_CAPABILITIES,
    TorchLikeAdapter,
)
from fsdp_conformance.harness import Capability


class _Torch(TorchLikeAdapter, BuiltInAdapter):
    version = str(torch.__version__)
    api = torch.distributed.fsdp
    deviations = Path(__file__).with_name("torch_fsdp1.toml")
    capabilities = FURTHER_CAPABILITIES.union(
        TorchLikeAdapter.capabilities,
        [Capability.ASYNC_SAVE, Capability.PACKED_WEIGHTS, Capability.OWN_POLICIES],
    )


class TorchAdapter(_Torch):
    """With its default flat parameters."""

    name = "torch"


class TorchOrigParamsAdapter(_Torch):
    """With `use_orig_params=True`."""

    name = "torch-orig-params"
    use_orig_params = True
    capabilities = _Torch.capabilities | {
        # `zero_grad` drops the parameters' views. The flat gradient goes in the next forward.
        Capability.GRADIENT_BUFFER,
        Capability.SUMMON_GRADS,
        Capability.STEP_IN_BACKWARD,
        Capability.TENSOR_PARALLEL,
        Capability.SEQUENCE_PARALLEL,
        Capability.COMPILED_UNITS,
        Capability.COMPILED_MODEL,
    }
