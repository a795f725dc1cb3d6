"""Pipelines, by torch's stages and schedules."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.distributed import pipelining

from fsdp_conformance.adapters.torch_parallel.meshes import from_each_rank, mesh_of
from fsdp_conformance.harness import Axis, Loss, Recipe, Schedule, ShardedModule

_SCHEDULES = {
    Schedule.GPIPE: pipelining.ScheduleGPipe,
    Schedule.ONE_F_ONE_B: pipelining.Schedule1F1B,
    Schedule.INTERLEAVED: pipelining.ScheduleInterleaved1F1B,
    Schedule.ZERO_BUBBLE: pipelining.ScheduleInterleavedZeroBubble,
}


def keep_own_stages(model: nn.Module, recipe: Recipe) -> list[str]:
    """Put None in place of other ranks' stages, and return the paths of this rank's."""
    mesh = mesh_of(recipe, Axis.PIPELINE)
    names = [name for name, _ in model.named_children()]
    own = names[mesh.get_local_rank() :: mesh.size()]
    for name in set(names).difference(own):
        model.register_module(name, None)
    return own


class Pipelined(ShardedModule):
    """For a root that `keep_own_stages` has thinned out, and whose stages are sharded."""

    _schedule: Any = None

    def run_schedule(self, inputs: Tensor, targets: Tensor, loss: Loss) -> Sequence[Tensor]:
        self._loss = loss
        self._schedule = self._schedule or self._build_schedule()
        first, *_, last = self.module._modules.values()
        losses: list[Tensor] = []
        self._schedule.step(
            *([] if first is None else [inputs]),
            **({} if last is None else {"target": targets, "losses": losses}),
        )
        return losses

    def _build_schedule(self) -> Any:
        plan, modules = self.recipe.pipeline, self.module._modules.values()
        assert plan is not None
        group = mesh_of(self.recipe, Axis.PIPELINE).get_group()
        stages = [
            pipelining.PipelineStage(module, index, len(modules), self.recipe.device, group=group)
            for index, module in enumerate(modules)
            if module is not None
        ]
        return _SCHEDULES[plan.schedule](
            stages if plan.schedule.interleaves else stages[0],
            plan.microbatches,
            loss_fn=lambda output, target: self._loss(output, target),
        )

    def of_all_stages(self, named: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Collective: these CPU tensors, with those of the other ranks' stages."""
        if not self.recipe.pipeline:
            return dict(named)
        ranks = from_each_rank(named, mesh_of(self.recipe, Axis.PIPELINE).get_group())
        return {name: value for each in ranks for name, value in each.items()}
