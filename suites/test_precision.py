"""precision: computing, reducing and keeping buffers in dtypes of their own."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from fsdp_conformance.harness import (
    Capability,
    ClassPolicy,
    Level,
    ModelProbe,
    Policy,
    Precision,
    SizePolicy,
    Trial,
    World,
    assert_same_tensors,
    clause,
    default_loss,
    min_world_size,
    precondition,
    record_collectives,
)
from fsdp_conformance.models import Bundled, Nested, SmallIntegers, narrow_resnet, resnet50
from fsdp_conformance.suites._cases import FP16, cases, dtypes
from fsdp_conformance.suites._checks import assert_dtype, assert_used, copies, weights
from fsdp_conformance.suites._units import is_unit
from fsdp_conformance.suites._wire import require_visible

MIXED = Capability.MIXED_PRECISION
FULL_NORMS = [MIXED, Capability.BATCH_NORM_FULL_PRECISION]
HALF, BF16, SINGLE = torch.float16, torch.bfloat16, torch.float32

Dtype = torch.dtype | None
Norm = Callable[[int], nn.Module]

each_low = cases("dtype", fp16=HALF, bf16=BF16)
each_param = cases("param", param_none=None, param_fp16=HALF, param_bf16=BF16)
each_reduce = cases(
    "reduce", reduce_none=None, reduce_fp16=HALF, reduce_bf16=BF16, reduce_fp32=SINGLE
)
each_buffer = cases("buffer", buffer_none=None, buffer_fp16=HALF, buffer_bf16=BF16)
each_offload = cases("offload", resident=False, offload=True)
each_norm = cases("norm", local=nn.BatchNorm2d, synced=nn.SyncBatchNorm)


# Linear layers


@clause("precision.forward_dtypes", Level.OPTIONAL, needs=[MIXED], uses=dtypes)
@each_buffer
@each_reduce
@each_param
def test_forward_dtypes(fsdp_world: World, param: Dtype, reduce: Dtype, buffer: Dtype) -> None:
    """In every unit and every step, forward must see the master weights rounded to the parameter
    dtype, and floating-point buffers rounded to the buffer dtype. What is not asked to be cast,
    integer buffers included, must be left as it is."""
    recipe = fsdp_world.recipe(Nested, Nested.UNITS, precision=Precision(param, reduce, buffer))
    trial = fsdp_world.trial(recipe, watch=True)
    buffer = (trial.recipe.options.precision or Precision()).buffer  # It may come in a bundle.
    plain = recipe.model()
    masters: Mapping[str, Tensor] = copies(dict(plain.named_parameters()))

    for _ in range(2):
        forward = trial.forward()

        assert_used(trial, masters, "forward")
        for name, seen in trial.probe.used_buffers().items():
            original = plain.get_buffer(name)
            expected = original.to(buffer) if buffer and original.is_floating_point() else original
            assert_dtype({name: seen}, expected.dtype, "the buffer in forward")
            assert_same_tensors({name: seen.value}, {name: expected}, "wrong buffer in forward")
        trial.backward(forward)
        trial.finish_step()
        masters = weights(trial)


@clause("precision.wire_dtypes", Level.OPTIONAL, needs=[MIXED], uses=dtypes)
@min_world_size(2)
@each_buffer
@each_reduce
@each_param
def test_wire_dtypes(fsdp_world: World, param: Dtype, reduce: Dtype, buffer: Dtype) -> None:
    """Parameters must be gathered in the parameter dtype, and gradients reduced in the reduction
    dtype, which by default is the one that they were computed in.

    Collectives of integers are a library's own bookkeeping, and are not looked at.
    """
    recipe = fsdp_world.recipe(Nested, Nested.UNITS, precision=Precision(param, reduce, buffer))
    trial = fsdp_world.trial(recipe)
    elements = sum(weight.numel() for weight in trial.reference.masters.values())
    reductions = ("reduce_scatter", "all_reduce", "reduce", "all_to_all")
    kinds = {"gathered": ("all_gather",), "reduced": reductions}
    dtypes = {"gathered": param or SINGLE, "reduced": reduce or param or SINGLE}

    for _ in range(2):
        with record_collectives() as wire:
            trial.backward(trial.forward())
        require_visible(fsdp_world, wire, elements, precision=recipe.options.precision)

        for kind, ops in kinds.items():
            calls = [each for each in wire if each.op in ops and "float" in each.dtype]
            wrong = [str(each) for each in calls if f"torch.{each.dtype}" != str(dtypes[kind])]
            assert not wrong, f"must be {kind} in {dtypes[kind]}, but saw {wrong[0]}"
            assert sum(each.numel for each in calls) >= elements, f"not every element was {kind}"
        trial.finish_step()


@clause("precision.exact_gradients", Level.OPTIONAL, needs=[MIXED], uses=dtypes)
@each_offload
@each_reduce
@each_param
def test_exact_gradients(fsdp_world: World, param: Dtype, reduce: Dtype, offload: bool) -> None:
    """Where no dtype involved has to round, outputs, gradients and weights must be exact.

    A low-precision tolerance is wide enough to hide one wrong element; small integers need none.
    With reduction in fp32 the ranks' gradients differ so in size that only fp32 holds their sum.
    """
    world = fsdp_world
    precision = Precision(param, reduce)
    recipe = world.recipe(
        SmallIntegers, SmallIntegers.UNITS, precision=precision, cpu_offload=offload
    )
    trial = world.trial(recipe, exact=True)
    # The factor makes the mean over the ranks a whole number again.
    factor = world.size / (1024 if world.rank and (reduce or param or SINGLE) == SINGLE else 1)

    for _ in range(2):
        trial.zero_grad()
        trial.backward(trial.forward(), loss=lambda output: output.float().sum() * factor)
        trial.check_grads()
    trial.step()
    trial.check_state()


@clause("precision.master_weights", Level.OPTIONAL, needs=[MIXED])
@each_offload
@each_low
def test_master_weights(fsdp_world: World, dtype: torch.dtype, offload: bool) -> None:
    """The optimizer must get fp32 gradients and update fp32 master weights, which must never pass
    through the low precision, not even at the start.

    Other clauses start from trainable weights that are exact in the low dtype."""
    fsdp_world.rounds_weights = False
    precision = Precision(dtype, dtype)
    recipe = fsdp_world.recipe(Nested, Nested.UNITS, precision=precision, cpu_offload=offload)
    trial = fsdp_world.trial(recipe)
    expected = {name: nn.Parameter(weight) for name, weight in weights(trial).items()}
    optimizer = trial.recipe.build_optimizer(expected.items())

    for _ in range(3):
        trial.backward(trial.forward())
        grads = trial.sharded.full_grads()
        trial.finish_step()

        assert_dtype(grads, SINGLE, "the gradients")
        for name, weight in expected.items():
            weight.grad = grads[name]
        optimizer.step()
    rounding = dict.fromkeys(expected, 4 * torch.finfo(SINGLE).eps)
    state = trial.sharded.full_state()
    masters = {name: state[name] for name in expected}
    assert_same_tensors(masters, expected, "the masters lost precision", rounding)
    trial.check_state(state)


@clause("precision.casts_inputs", Level.OPTIONAL, needs=[MIXED, Capability.CASTS_INPUTS])
@cases("keywords", positional=False, keyword=True)
@each_low
def test_casts_inputs(fsdp_world: World, dtype: torch.dtype, keywords: bool) -> None:
    """The root must cast floating-point inputs to the parameter dtype, also inside lists, dicts
    and keyword arguments, and must leave integer inputs alone."""
    recipe = fsdp_world.recipe(Bundled, Bundled.UNITS, precision=Precision(dtype))
    trial = fsdp_world.trial(recipe, watch=True)
    trial.feed = lambda tensor: tensor.float() if tensor.is_floating_point() else tensor

    for _ in range(2):
        x, more = trial.batch()
        trial.backward(trial.forward(x=x, more=more) if keywords else trial.forward(x, more))
        seen = [each.dtype for each in trial.probe.forwards[""].inputs]
        assert seen == [dtype, dtype, dtype, torch.int64], f"forward got inputs of {seen}"
        trial.finish_step()
    trial.check_state()


# Batch norm


def norms(probe: ModelProbe) -> list[str]:
    kinds = (nn.BatchNorm2d, nn.SyncBatchNorm)
    return [path for path, module in probe.modules.items() if isinstance(module, kinds)]


def assert_only_norms_are_fp32(probe: ModelProbe, dtype: torch.dtype) -> None:
    __tracebackhide__ = True
    paths = norms(probe)
    for path, forward in probe.forwards.items():
        seen = {**forward.parameters, **forward.buffers, "input": forward.inputs[0]}
        if path in paths and seen["input"].dtype == dtype:
            del seen["input"]  # With fp32 parameters, the kernel computes in fp32 either way.
        floats = {name: each for name, each in seen.items() if each.dtype.is_floating_point}
        assert_dtype(floats, SINGLE if path in paths else dtype, f"the tensors of {path!r}")


def narrow(world: World, norm: Norm, dtype: torch.dtype, policy: Policy) -> Trial:
    if norm is nn.SyncBatchNorm:
        world.require_accelerator("SyncBatchNorm")
    precision = Precision(dtype, dtype, dtype)
    recipe = world.recipe(lambda: narrow_resnet(norm), policy, precision=precision)
    return world.trial(recipe, watch=True)


@clause(
    "precision.resnet50",
    Level.OPTIONAL,
    needs=[*FULL_NORMS, Capability.SIZE_POLICY, Capability.LOCAL_PARAMETERS],
    uses=[Capability.BUFFER_DTYPE],
)
def test_resnet50(fsdp_world: World) -> None:
    """In ResNet-50 with SyncBatchNorm, under a size-based policy and fp16 parameters, reduction
    and buffers, each batch norm must be a unit of its own and compute in fp32. Forward and
    backward must give a finite output and a finite gradient for every parameter.

    The image is 1000 pixels wide on real accelerators. Values are compared on a narrow network.
    """
    world = fsdp_world
    world.require_accelerator("SyncBatchNorm")
    side = 64 if world.hardware.is_simulated else 1000
    model = world.seeded(lambda: resnet50(nn.SyncBatchNorm, side))()
    probe = ModelProbe(model)
    probe.watch(values=False)
    precondition(len(norms(probe)) == 53, "the model has 53 batch norms")
    sharded = world.shard(world.recipe(lambda: model, SizePolicy(2_000_000), precision=FP16))

    output = sharded.forward(model.batch(world.generator())[0].to(world.device, HALF))
    sharded.backward(default_loss(output))

    merged = [path for path in norms(probe) if not is_unit(sharded, path)]
    assert not merged, f"these batch norms are no units of their own: {merged}"
    assert_only_norms_are_fp32(probe, HALF)
    results = sharded.full_grads() | {"output": output.detach()}
    assert set(results) == {"output", *probe.parameters()}, "a parameter has no gradient"
    unsound = [name for name, each in results.items() if not 0 < float(each.norm()) < torch.inf]
    assert not unsound, f"all zero or not finite: {unsound}"


@clause(
    "precision.batch_norm_training",
    Level.OPTIONAL,
    needs=FULL_NORMS,
    uses=[Capability.BUFFER_DTYPE, Capability.SIZE_POLICY],
)
@each_norm
@each_low
def test_batch_norm_training(fsdp_world: World, dtype: torch.dtype, norm: Norm) -> None:
    """Under a wrap policy and mixed precision, batch norms must compute in fp32 and all else in the
    low precision. Outputs, gradients and running statistics must match the reference, and so must
    the output in evaluation."""
    trial = narrow(fsdp_world, norm, dtype, SizePolicy(300))

    for _ in range(2):
        forward = trial.forward()
        assert_only_norms_are_fp32(trial.probe, dtype)
        trial.backward(forward)
        trial.finish_step()
        trial.realign()

    trial.set_mode(training=False)
    with torch.no_grad():
        trial.forward()
    trial.check_state()


@clause(
    "precision.running_statistics",
    Level.OPTIONAL,
    needs=FULL_NORMS,
    uses=[Capability.BUFFER_DTYPE, Capability.CLASS_POLICY],
)
@each_norm
@each_low
def test_running_statistics(fsdp_world: World, dtype: torch.dtype, norm: Norm) -> None:
    """Under mixed precision a batch norm's running statistics must follow, to fp32 accuracy, from
    the inputs that it got: this rank's for BatchNorm, and all ranks' for SyncBatchNorm."""
    world = fsdp_world
    trial = narrow(world, norm, dtype, ClassPolicy((nn.Conv2d,)))
    plain = trial.recipe.model().double()

    for _ in range(2):
        trial.backward(trial.forward())
        trial.finish_step()

        assert_only_norms_are_fp32(trial.probe, dtype)
        expected = {}
        for path in norms(trial.probe):
            x = trial.probe.forwards[path].inputs[0].value.cpu().double()
            x = world.stack(x).flatten(0, 1) if norm is nn.SyncBatchNorm else x
            buffers = dict(plain.get_submodule(path).named_buffers(path))
            mean, variance, count = buffers.values()
            nn.functional.batch_norm(x, mean, variance, training=True)
            count += 1
            expected.update(buffers)
        rounding = dict.fromkeys(expected, 32 * torch.finfo(SINGLE).eps)
        assert_same_tensors(trial.probe.buffers(), expected, "wrong running statistics", rounding)
        trial.realign()
