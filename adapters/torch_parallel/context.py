"""Context parallelism, by torch's ring attention."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from fsdp_conformance.adapters.torch_parallel.meshes import mesh_of
from fsdp_conformance.harness import Axis, ShardedModule


class SplitContext(ShardedModule):
    @contextmanager
    def split_context(self, *tensors: Tensor) -> Iterator[Sequence[Tensor]]:
        # Only now, since the package changes DTensor's rules as it is imported.
        from torch.distributed.tensor.experimental import context_parallel

        parts, mesh = [each.clone() for each in tensors], mesh_of(self.recipe, Axis.CONTEXT)
        dimensions, lent = [1] * len(parts), set(parts)
        with context_parallel(
            mesh, buffers=parts, buffer_seq_dims=dimensions, no_restore_buffers=lent
        ):
            yield parts
