"""Faults that need a size, a count or a length of run, and waste outside training's own memory."""

from planted_call import in_example, in_fsdp2
from planting import modelled_on
from torch.distributed.fsdp._fully_shard import _fsdp_collectives
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

from fsdp_conformance.adapters.torch_fsdp2.state import State
from fsdp_conformance.harness import ShardedModule
from tinyfsdp import ShardedModel, layout
from tinyfsdp.unit import Unit

WRONG = "wrong (output|state) after 1 steps?"


def drop_last_bucket(patch, size):
    @patch.after(_fsdp_collectives, "foreach_reduce_scatter_copy_in")
    def _(grads, buffer, ranks):
        if len(buffer) > size:
            buffer[len(buffer) // size * size :] = 0


@in_fsdp2("scale.sizes", "large", WRONG)
@in_fsdp2("scale.options", "large-offload", WRONG)
@in_fsdp2("scale.no_sync", "large", WRONG)
def the_last_bucket_is_not_reduced(patch):
    """Only full buckets of 2 MiB are sent, in a unit that has one."""
    drop_last_bucket(patch, 2**19)


@in_example("scale.sizes", "many-units", WRONG)
def a_step_reduces_at_most_128_units(patch):
    """The queue of reductions has a fixed length."""

    @patch.around(Unit, "reduce")
    def _(original, unit, *args):
        shared = unit.shared
        shared.queued = getattr(shared, "queued", 0) + 1
        if shared.queued <= 128:
            original(unit, *args)
        shared.queued *= bool(shared.holds)


@in_example("scale.long_runs", "steps", "wrong output after 256 steps")
def a_counter_of_steps_wraps_around(patch):
    """It has eight bits, and zero stands for nothing to do."""

    @patch.around(ShardedModule, "step")
    def _(original, sharded):
        sharded.steps = (getattr(sharded, "steps", 0) + 1) % 256
        if sharded.steps:
            original(sharded)


@in_example("scale.ranks", "w8", WRONG)
@in_example("scale.ranks_options", "fp16", WRONG)
def the_mean_is_over_at_most_four_ranks(patch):
    """The divisor is the size of a node that has four devices."""
    patch.rewrite(layout.average, "= group.size()", "= min(group.size(), 4)")


@in_example("scale.ranks", "w3", WRONG)
def the_divisor_is_a_power_of_two(patch):
    """It is taken from the number of ranks by a shift."""
    patch.rewrite(layout.average, "= group.size()", "= 1 << group.size().bit_length() - 1")


@in_fsdp2("scale.checkpoints", "many-whole", "resuming differs from never stopping")
def moments_are_loaded_in_the_order_of_their_names(patch):
    """So that of `w10` comes before that of `w2`."""

    @patch.around(State, "load_optimizer_state")
    def _(original, sharded, state):
        names = [name for name in state["state"] if name.startswith("w")]
        moved = {
            name: state["state"][other] for name, other in zip(names, sorted(names), strict=True)
        }
        original(sharded, state | {"state": state["state"] | moved})


@in_example("memory.host", "", "on the host: each layer")
def the_whole_model_stays_in_pinned_memory(patch):
    """It is the copy through which the shards went to the device."""

    @patch.before(Unit, "_take")
    def _(unit, whole, places):
        vars(unit).setdefault("staged", []).append(whole.detach().pin_memory())


@in_fsdp2("memory.host_offload", "", "on the host: each layer")
def offloaded_shards_are_views_of_whole_parameters(patch):
    """So every host keeps the whole model."""

    @patch.before(FSDPParam, "_init_sharded_param")
    def _(parameter, whole, *args):
        parameter.base = whole.detach().cpu() if parameter.offload_to_cpu else None


@in_example("memory.no_leaks", "plain", "grew by so many bytes: {'host'")
def each_step_leaks_a_pinned_copy(patch):
    """The shards are kept for a roll-back that never comes."""

    @patch.after(ShardedModule, "step")
    def _(sharded):
        copies = [each.detach().cpu().pin_memory() for each in sharded.module.parameters()]
        vars(sharded).setdefault("history", []).append(copies)


@modelled_on("https://github.com/pytorch/pytorch/issues/149640")
@in_fsdp2("memory.loading", "from-rank0", "the peak of loading: each layer")
def a_broadcast_state_arrives_all_at_once(patch):
    """Every tensor is on the device before the first is cut."""

    @patch.around(State, "load_from_rank0")
    def _(original, sharded, state):
        device = sharded.recipe.device
        original(sharded, {name: each.to(device) for name, each in state.items()})


@in_fsdp2("memory.rank0_state", "", "the host's peak: each layer")
def every_rank_takes_the_state_to_its_host(patch):
    """The others drop it only afterwards."""

    @patch.before(State, "rank0_state_dict")
    def _(sharded):
        return [each.full_tensor().cpu() for each in sharded.module.parameters()]


@in_fsdp2("memory.sharded_checkpoint", "saving-with-optimizer", "the peak of saving: each layer")
def a_sharded_checkpoint_gathers_the_moments(patch):
    """It cuts them again to write them."""

    @patch.before(State, "save_shards")
    def _(sharded, *args, **kwargs):
        sharded.optimizer_state()


@in_example("memory.moving", "", "after moving to the CPU: each layer")
def units_keep_their_first_shards(patch):
    """A move leaves those on the device."""

    @patch.after(ShardedModel, "__init__")
    def _(model, *args):
        model.first = [each.detach() for each in model.module.parameters()]
