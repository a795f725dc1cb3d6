"""Unmodified FSDP1, FSDP2 and DDP train on the simulator as the plain model does on the CPU."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close


def make_model(seed=0, outputs=2):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 7), nn.LayerNorm(7), nn.Tanh(), nn.Linear(7, outputs))


def batch(rank):
    return torch.randn(4, 5, generator=torch.Generator().manual_seed(rank))


def joined_batch():
    return torch.cat([batch(rank) for rank in range(dist.get_world_size())])


def train(model, inputs, optimizer=None, steps=3):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(steps):
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()
    return model


def fsdp1(model, **options):
    options.setdefault("device_id", torch.sim.current_device())
    return FSDP(model, auto_wrap_policy=ModuleWrapPolicy([nn.Linear]), **options)


def fsdp2(model, mesh_shape=(3,), **options):
    names = ("replicate", "shard")[-len(mesh_shape) :]
    mesh = init_device_mesh("sim", mesh_shape, mesh_dim_names=names)
    for module in (model[0], model[3], model):
        fsdp.fully_shard(module, mesh=mesh, **options)
    return model


def checkpointed(model, implementation):
    model[1] = checkpoint_wrapper.checkpoint_wrapper(model[1], implementation)
    return model


def full_state(model):
    state = states.get_model_state_dict(
        model, options=states.StateDictOptions(full_state_dict=True)
    )
    return {name: value.cpu() for name, value in state.items()}


Impl = checkpoint_wrapper.CheckpointImpl
SHARDERS = {
    "fsdp1": fsdp1,
    "fsdp1-orig-params": functools.partial(fsdp1, use_orig_params=True),
    "fsdp1-offload": functools.partial(fsdp1, cpu_offload=fsdp.CPUOffload(offload_params=True)),
    "fsdp1-device-no-index": lambda model: fsdp1(model, device_id=torch.device("sim")),
    "fsdp1-on-device": lambda model: fsdp1(model.to("sim"), device_id=None),
    "fsdp1-reentrant": lambda model: fsdp1(checkpointed(model, Impl.REENTRANT)),
    "fsdp2": fsdp2,
    "fsdp2-hybrid": functools.partial(fsdp2, mesh_shape=(3, 1)),
    "fsdp2-checkpointed": lambda model: fsdp2(checkpointed(model, Impl.NO_REENTRANT)),
    "ddp": lambda model: DistributedDataParallel(model.to("sim")),
    "ddp-find-unused": lambda model: DistributedDataParallel(
        model.to("sim"), device_ids=[torch.sim.current_device()], find_unused_parameters=True
    ),
}


@pytest.mark.parametrize("name", SHARDERS)
def test_training_matches_the_unsharded_model(rank, name):
    model = train(SHARDERS[name](make_model()), batch(rank).to("sim"))
    assert_close(full_state(model), train(make_model(), joined_batch()).state_dict())


def test_fsdp2_offloads_to_pinned_memory(rank):
    model = fsdp2(make_model(), offload_policy=fsdp.CPUOffloadPolicy(pin_memory=True))
    train(model, batch(rank).to("sim"))
    assert model[0].weight.to_local().is_pinned()
    reference = train(make_model(), joined_batch())
    assert_close(model(batch(0).to("sim")).cpu(), reference(batch(0)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("version", [1, 2])
def test_mixed_precision_computes_what_the_cast_model_does(rank, version, dtype):
    if version == 1:
        model = fsdp1(make_model(), mixed_precision=fsdp.MixedPrecision(dtype, torch.float32))
    else:
        model = fsdp2(make_model(), mp_policy=fsdp.MixedPrecisionPolicy(dtype, torch.float32))
    train(model, batch(rank).to("sim"), steps=1)

    expected = make_model()
    for other in range(3):
        cast = make_model().to("sim", dtype)
        cast(batch(other).to("sim", dtype)).square().mean().backward()
        for master, low in zip(expected.parameters(), cast.parameters(), strict=True):
            master.data -= 0.1 * low.grad.cpu().float() / 3
    assert_close(full_state(model), expected.state_dict())


def test_sync_module_states_and_summon(rank):
    model = fsdp1(make_model(seed=rank), sync_module_states=True)
    with FSDP.summon_full_params(model):
        assert_close(model.module[0].weight.cpu(), make_model(seed=0)[0].weight)
    with FSDP.summon_full_params(model, writeback=False, rank0_only=True, offload_to_cpu=True):
        if rank == 0:
            assert_close(model.module[0].weight, make_model(seed=0)[0].weight)


def test_clipping_and_loss_scaling(rank):
    model, reference = fsdp1(make_model()), make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = ShardedGradScaler("sim", init_scale=8.0)
    scaler.scale(model(batch(rank).to("sim")).square().mean()).backward()
    scaler.unscale_(optimizer)
    reference(joined_batch()).square().mean().backward()
    norm = nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
    assert_close(model.clip_grad_norm_(0.1).cpu(), norm)
    scaler.step(optimizer)
    scaler.update()
    torch.optim.SGD(reference.parameters(), lr=0.1).step()
    assert_close(full_state(model), reference.state_dict())

    scaler.scale(model(batch(rank).to("sim")).sum() * (torch.inf if rank == 1 else 1)).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 4.0
    assert_close(full_state(model), reference.state_dict())


def test_full_optimizer_state(rank):
    model, reference = fsdp1(make_model()), make_model()
    optimizer, expected = (torch.optim.Adam(each.parameters()) for each in (model, reference))
    train(model, batch(rank).to("sim"), optimizer)
    train(reference, joined_batch(), expected)
    state = FSDP.full_optim_state_dict(model, optimizer, rank0_only=False)["state"]
    assert_close(state["0.weight"]["exp_avg"].cpu(), expected.state[reference[0].weight]["exp_avg"])


@pytest.mark.parametrize("name", ["fsdp1", "fsdp1-orig-params", "fsdp2"])
def test_checkpoint_resumes_training(rank, name, tmp_path):
    def start(seed):
        # With an empty shard, torch's loader misreads FSDP1's param_groups, on any device.
        model = SHARDERS[name](make_model(seed, outputs=3))
        return model, torch.optim.AdamW(model.parameters())

    def state_of(model, optimizer):
        return dict(zip(["model", "optim"], states.get_state_dict(model, optimizer), strict=True))

    inputs = batch(rank).to("sim")
    (saved, saved_optimizer), (loaded, optimizer) = start(0), start(1)
    train(saved, inputs, saved_optimizer)
    dcp.save(state_of(saved, saved_optimizer), checkpoint_id=tmp_path)
    state = state_of(loaded, optimizer)
    dcp.load(state, checkpoint_id=tmp_path)
    states.set_state_dict(
        loaded, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"]
    )
    assert_close(
        full_state(train(loaded, inputs, optimizer)),
        full_state(train(saved, inputs, saved_optimizer)),
    )


def test_checkpoint_loads_where_a_rank_has_no_shard(rank, tmp_path):
    saved, loaded = fsdp1(make_model(seed=0)), fsdp1(make_model(seed=1))
    dcp.save(states.get_model_state_dict(saved), checkpoint_id=tmp_path)
    state = states.get_model_state_dict(loaded)
    assert bool(state["3.bias"].local_shards()) == (rank != 2)
    dcp.load(state, checkpoint_id=tmp_path)
    states.set_model_state_dict(loaded, state)
    assert_close(full_state(loaded), make_model(seed=0).state_dict())


def test_sharded_random_init_gives_each_shard_its_own_values(rank):
    with torch.device("meta"):
        model = make_model()
    fsdp2(model).to_empty(device="sim")
    model[0].reset_parameters()
    weight = model[0].weight.full_tensor().cpu()
    assert weight.isfinite().all()
    assert weight.unique().numel() == weight.numel()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_sync_batch_norm_sees_the_joined_batch(rank, dtype):
    sizes = [2, 3, 1]
    inputs, grads = (torch.randn(sum(sizes), 4, 3).to(dtype) for _ in range(2))
    reference = nn.BatchNorm1d(4)
    nn.init.normal_(reference.weight)
    norm = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(reference)).to("sim")

    mine = inputs.split(sizes)[rank].to("sim").requires_grad_()
    output = norm(mine)
    output.backward(grads.split(sizes)[rank].to("sim"))
    dist.all_reduce(norm.weight.grad)
    dist.all_reduce(norm.bias.grad)
    joined = inputs.float().requires_grad_()
    expected = reference(joined)
    expected.backward(grads.float())

    assert_close(output.cpu(), expected.split(sizes)[rank].to(dtype))
    assert_close(mine.grad.cpu(), joined.grad.split(sizes)[rank].to(dtype))
    assert_close(norm.weight.grad.cpu(), reference.weight.grad)
    assert_close(norm.bias.grad.cpu(), reference.bias.grad)
    assert_close(norm.state_dict(), reference.state_dict(), check_device=False)
