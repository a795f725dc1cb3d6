"""Faults in the example, for the clauses that judge a whole run and not one feature."""

import torch
from planting import caught_by

from tinyfsdp.unit import Unit

TINY = "tinyfsdp"


@caught_by("memory.below_ddp", "", "the peak is .* against DDP's", TINY)
def whole_weights_and_gradients_are_kept(patch):
    """A unit keeps its last gathered parameters and its last whole gradients."""

    @patch.before(Unit, "release")
    def _(unit):
        unit.last_wholes = [each.clone() for each in unit.wholes()]

    @patch.before(Unit, "reduce")
    def _(unit, shards, grads):
        unit.last_grads = list(grads)


@caught_by("generated.scenarios", "", r"wrong gradients.*Evaluate\(\)", TINY)
def evaluation_forgets_the_held_gradients(patch):
    """A forward without gradients drops those of earlier passes."""

    @patch.before(Unit, "hold")
    def _(unit):
        if not torch.is_grad_enabled() and torch._C._current_graph_task_id() == -1:
            for shard in unit.shards:
                shard.grad = None
