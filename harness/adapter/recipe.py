"""What the suite asks of a library, in library-neutral terms.

Every field that a library may lack maps to a capability in `needs`, which the harness checks
before the adapter sees the request. So no option is ever dropped silently, not even by an adapter
that is older than the option.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from fsdp_conformance.harness.adapter.capabilities import Capability
from fsdp_conformance.harness.adapter.parallelism import Axis, Pipeline, TensorParallel

OptimizerFactory = Callable[[Iterable[Any]], torch.optim.Optimizer]


def _asked(conditions: dict[Capability, object]) -> set[Capability]:
    return {capability for capability, wanted in conditions.items() if wanted}


@dataclass(frozen=True)
class SizePolicy:
    """From the leaves up, a module is a unit once it has `min_params` elements not yet in one.

    A library may ask for more than that number, and may count the units inside too."""

    min_params: int
    """Elements."""
    capability: ClassVar = Capability.SIZE_POLICY


@dataclass(frozen=True)
class ClassPolicy:
    """Every instance of one of `classes` is a unit."""

    classes: tuple[type[nn.Module], ...]
    """Their subclasses count too."""
    capability: ClassVar = Capability.CLASS_POLICY


@dataclass(frozen=True)
class AlwaysPolicy:
    """Every module is a unit."""

    capability: ClassVar = Capability.ALWAYS_POLICY


Policy = SizePolicy | ClassPolicy | AlwaysPolicy


class Strategy(StrEnum):
    """What is sharded."""

    FULL = "full"
    """Parameters, gradients and optimizer state. An inner unit is freed after its forward."""
    GRAD_OP = "grad-op"
    """The same at rest, but every unit stays gathered from its forward until its backward."""
    NONE = "none"
    """Nothing: each rank holds the whole model."""


class Prefetch(StrEnum):
    """When the next unit is gathered."""

    DEFAULT = "default"
    """As the library likes."""
    OFF = "off"
    """Only when it is needed."""
    BACKWARD = "backward"
    """In backward, before the current unit computes."""
    FORWARD = "forward"
    """In forward as well."""


@dataclass(frozen=True)
class ParameterGroup:
    """Optimizer settings for the parameters at or below some paths."""

    paths: tuple[str, ...]
    """Of modules or parameters."""
    settings: Mapping[str, Any]
    """Such as `lr`."""


@dataclass(frozen=True)
class Precision:
    """Mixed precision. Shards and optimizer state keep the model's own dtype."""

    param: torch.dtype | None = None
    """The dtype of gathered parameters in forward and backward. None leaves them as they are."""
    reduce: torch.dtype | None = None
    """The dtype in which gradients are reduced. None means the dtype they were computed in."""
    buffer: torch.dtype | None = None
    """The dtype of floating-point buffers. None leaves them as they are."""
    output: torch.dtype | None = None
    """The dtype of each unit's floating-point results. None leaves them as they are."""
    uncast_inputs: bool = False
    """No unit casts its inputs, not even the root."""

    def is_met_by(self, bundle: Precision) -> bool:
        """Whether `bundle` is the same, but for casting buffers that this leaves alone."""
        asked = replace(self, reduce=self.reduce or self.param, buffer=self.buffer or bundle.buffer)
        return asked == replace(bundle, reduce=bundle.reduce or bundle.param)

    def needs(self) -> set[Capability]:
        return _asked(
            {
                Capability.MIXED_PRECISION: self.param,
                Capability.REDUCE_DTYPE: self.reduce not in (None, self.param),
                Capability.BUFFER_DTYPE: self.buffer,
                Capability.OUTPUT_DTYPE: self.output,
                Capability.UNCAST_INPUTS: self.uncast_inputs,
            }
        )


@dataclass(frozen=True)
class Compile:
    """`torch.compile`, with graph breaks allowed."""

    whole: bool = False
    """Compile the sharded model as one, and not each inner unit by itself."""
    backend: str = "aot_eager"
    """That of `torch.compile`."""

    def needs(self) -> set[Capability]:
        return {Capability.COMPILED_MODEL if self.whole else Capability.COMPILED_UNITS}


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to shard. The defaults are full sharding, which every library must offer."""

    strategy: Strategy = Strategy.FULL
    """What is sharded, and how long a unit stays gathered."""
    replicas: int | None = None
    """Hybrid sharding: cut the group into this many runs of ranks, and shard within each run."""
    prefetch: Prefetch = Prefetch.DEFAULT
    """When the next unit is gathered."""
    precision: Precision | None = None
    """Mixed precision. With None, all is computed in the model's own dtypes."""
    loss_scale: float | None = None
    """Scale the loss dynamically, from this value: `backward` scales, and `step` unscales."""
    cpu_offload: bool = False
    """Keep shards, their gradients and the optimizer's step on the CPU."""
    sync_module_states: bool = False
    """Start every rank from the parameters and buffers of the group's first rank."""
    meta_init: bool = False
    """The model may come on the meta device; each module's `reset_parameters` initialises it."""
    gradient_divisor: float | None = None
    """Divide the sum of the ranks' gradients by this, and not by their number."""
    tuning: str | None = None
    """One of the names that `Adapter.tunings` gives."""
    reshard_to: int | None = None
    """After its forward, keep an inner unit divided within runs of so many ranks, which is where
    backward then gathers it."""
    compile: Compile | None = None
    """What to give to `torch.compile`."""
    true_precision: torch.dtype | None = None
    """Cast the whole model to this dtype, and keep no wider copy of its weights."""
    activation_checkpointing: bool = False
    """Of each inner unit keep only the input, and compute the rest again in backward."""
    rank0_loading: bool = False
    """Take all values from the group's first rank. On the others the model's parameters are on the
    meta device, and its buffers on the CPU, as when a pretrained model is loaded once."""

    def __post_init__(self) -> None:
        if self.true_precision and self.precision:
            raise ValueError("precision is either true or mixed")
        if self.replicas and self.strategy == Strategy.NONE:
            raise ValueError("replicas of an unsharded model are no hybrid")
        if self.reshard_to and self.strategy != Strategy.FULL:
            raise ValueError("`reshard_to` needs the strategy that reshards after forward")

    def needs(self) -> set[Capability]:
        parts = (each.needs() for each in (self.precision, self.compile) if each)
        return _asked(
            {
                Capability.SHARD_GRAD_OP: self.strategy == Strategy.GRAD_OP,
                Capability.NO_SHARD: self.strategy == Strategy.NONE,
                Capability.HYBRID: self.replicas,
                Capability.PREFETCH_OFF: self.prefetch == Prefetch.OFF,
                Capability.BACKWARD_PREFETCH: self.prefetch == Prefetch.BACKWARD,
                Capability.FORWARD_PREFETCH: self.prefetch == Prefetch.FORWARD,
                Capability.LOSS_SCALING: self.loss_scale,
                Capability.CPU_OFFLOAD: self.cpu_offload,
                Capability.SYNC_MODULE_STATES: self.sync_module_states,
                Capability.META_INIT: self.meta_init,
                Capability.GRADIENT_DIVISOR: self.gradient_divisor,
                Capability.TUNINGS: self.tuning,
                Capability.PARTIAL_RESHARD: self.reshard_to,
                Capability.TRUE_PRECISION: self.true_precision,
                Capability.ACTIVATION_CHECKPOINTING: self.activation_checkpointing,
                Capability.RANK0_LOADING: self.rank0_loading,
            }
        ).union(*parts)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Everything that `Adapter.shard` needs to set up training."""

    model: Callable[[], nn.Module]
    """Builds the plain model, usually on the CPU. The adapter calls it once."""
    units: tuple[str, ...] | Policy = ()
    """Paths of the modules to shard separately, or a policy. The root is a unit as well."""
    optimizer: OptimizerFactory
    """Builds the optimizer from parameters; see `build_optimizer`."""
    device: torch.device
    """Where this rank computes."""
    group: ProcessGroup
    """The data-parallel ranks, which train the model together on different batches. They are the
    whole world, unless the adapter declares `subgroup`."""
    mesh: DeviceMesh | None = None
    """A mesh with named dimensions, in which `group` lies. Ranks that have the same place in
    their groups get the same batches."""
    options: Options = Options()
    """How to shard."""
    ignored: tuple[str, ...] = ()
    """Paths of modules whose parameters stay whole and whose gradients stay local."""
    shard_root: bool = True
    """If false the root is no unit, and has no parameters outside the listed ones."""
    unit_groups: Mapping[str, ProcessGroup] = field(default_factory=dict)
    """Listed units that are sharded over another group than `group`."""
    parameter_groups: tuple[ParameterGroup, ...] = ()
    """Parameters with optimizer settings of their own. `build_optimizer` applies them. Whole units
    need `unit_parameter_groups`, and others `parameter_groups`."""
    initialise: Callable[[nn.Module], None] | None = None
    """With `meta_init`: fills one module's own tensors, in place of its `reset_parameters`."""
    rank0_state: bool = False
    """`Sharded.rank0_state_dict` will be called. Some libraries must be told at the start."""
    unit_options: Mapping[str, Options] = field(default_factory=dict)
    """Listed units whose precision or strategy differs from that in `options`."""
    joined: tuple[str, ...] = ()
    """Listed units, none inside another, that are gathered and freed as one."""
    methods: tuple[str, ...] = ()
    """Methods of units that use their parameters, such as `generate` or `blocks.0.encode`."""
    initial_state: Mapping[str, Tensor] | None = None
    """For a model on the meta device: a plain model's state on rank 0, and nothing on the
    others."""
    shard_dimensions: Mapping[str, int] = field(default_factory=dict)
    """Parameters, by name, with the dimension along which to cut them."""
    tensor_parallel: TensorParallel | None = None
    """Layers to split over the mesh's `Axis.TENSOR`, before they are sharded."""
    experts: tuple[str, ...] = ()
    """Listed units whose parameters have one expert for each index of their first dimension. The
    ranks along the mesh's `Axis.EXPERT` get equal runs of experts, which are then sharded over
    `Axis.SHARD`. The model sends the tokens to them. Gradients are divided by the size of `group`,
    which spans both."""
    pipeline: Pipeline | None = None
    """The model's children are stages, which are dealt out in turn along `Axis.PIPELINE`."""
    context_parallel: bool = False
    """`Sharded.split_context` will be called. `group` spans the mesh's `Axis.CONTEXT` too."""
    whole_checkpoint: bool = False
    """Checkpoints on disk will be whole, not sharded. Some libraries must be told at the start."""

    def __post_init__(self) -> None:
        named = (self.mesh.mesh_dim_names if self.mesh else None) or ()
        if missing := [axis.value for axis in self.model_axes() if axis not in named]:
            raise ValueError(f"the recipe needs a mesh with the dimension {missing[0]!r}")
        if self.mesh is None:
            return
        if not self.mesh.mesh_dim_names:
            raise ValueError("the dimensions of a recipe's mesh need names")
        members = dist.get_process_group_ranks(self.group)
        if outside := sorted(set(members).difference(self.mesh.mesh.flatten().tolist())):
            raise ValueError(f"the ranks {outside} of the recipe's group lie outside its mesh")

    def model_axes(self) -> list[Axis]:
        """The mesh's dimensions along which the ranks compute different parts of the model."""
        used = {
            Axis.PIPELINE: self.pipeline,
            Axis.EXPERT: self.experts,
            Axis.CONTEXT: self.context_parallel,
            Axis.TENSOR: self.tensor_parallel,
        }
        return [axis for axis, plan in used.items() if plan]

    def needs(self) -> set[Capability]:
        policy = set() if isinstance(self.units, tuple) else {self.units.capability}
        grouped = {path for group in self.parameter_groups for path in group.paths}
        by_unit = isinstance(self.units, tuple) and grouped <= set(self.units)
        own = {
            Capability.IGNORED_MODULES: self.ignored,
            Capability.SUBGROUP: self.group.size() != dist.get_world_size(),
            Capability.MESH: self.mesh is not None,
            Capability.UNWRAPPED_ROOT: not self.shard_root,
            Capability.UNIT_GROUPS: self.unit_groups,
            Capability.UNIT_PARAMETER_GROUPS: grouped and by_unit,
            Capability.PARAMETER_GROUPS: grouped and not by_unit,
            Capability.DEFERRED_INIT: self.initialise,
            Capability.RANK0_STATE_DICT: self.rank0_state,
            Capability.UNIT_OPTIONS: self.unit_options,
            Capability.JOINED_UNITS: self.joined,
            Capability.FORWARD_METHODS: self.methods,
            Capability.INITIAL_STATE: self.initial_state is not None,
            Capability.SHARD_DIMENSIONS: self.shard_dimensions,
            Capability.EXPERT_PARALLEL: self.experts,
            Capability.CONTEXT_PARALLEL: self.context_parallel,
            Capability.WHOLE_CHECKPOINT: self.whole_checkpoint,
        }
        parts = (self.options, *self.unit_options.values(), self.tensor_parallel, self.pipeline)
        return _asked(own).union(policy, *(each.needs() for each in parts if each))

    def unit_paths(self) -> list[str]:
        """The listed units, each before any unit that contains it, without the root."""
        if not isinstance(self.units, tuple):
            raise TypeError(f"the units are chosen by {self.units}, not listed")
        return sorted(self.units, key=lambda path: -path.count("."))

    def ignores(self, name: str) -> bool:
        """Whether a tensor or module is left alone. A unit inside an ignored module is not."""
        listed = self.units if isinstance(self.units, tuple) else ()
        around = [path for path in (*self.ignored, *listed) if f"{name}.".startswith(f"{path}.")]
        return max(around, key=len, default=None) in self.ignored

    def reduction_group(self, name: str) -> ProcessGroup | None:
        """The ranks over which a parameter's gradient is averaged; None if it is ignored."""
        if self.ignores(name):
            return None
        listed = self.units if isinstance(self.units, tuple) else ()
        around = [
            path for path in (*self.unit_groups, *listed) if f"{name}.".startswith(f"{path}.")
        ]
        return self.unit_groups.get(max(around, key=len, default=""), self.group)

    def with_optimizer(self, built: torch.optim.Optimizer | None) -> Recipe:
        """For a `ShardedModule` whose library wanted the optimizer before it sharded the model."""
        return replace(self, optimizer=lambda _: built) if built else self

    def build_optimizer(self, named: Iterable[tuple[str, nn.Parameter]]) -> torch.optim.Optimizer:
        """The optimizer over the library's parameters, given under their original names."""
        groups: list[dict[str, Any]] = [
            {"params": [], **group.settings} for group in self.parameter_groups
        ]
        rest = []
        for name, parameter in named:
            for group, filled in zip(self.parameter_groups, groups, strict=True):
                if any(f"{name}.".startswith(f"{path}.") for path in group.paths):
                    filled["params"].append(parameter)
                    break
            else:
                rest.append(parameter)
        return self.optimizer([*groups, {"params": rest}] if groups else rest)


@dataclass(frozen=True, kw_only=True)
class Wrapping:
    """The arguments of one `Adapter.wrap`."""

    device: torch.device
    """Where this rank computes. It is no request to move the module: `device_id` is."""
    group: ProcessGroup
    """The ranks to shard over."""
    options: Options = Options()
    """How to shard."""
    ignored: tuple[nn.Module, ...] = ()
    """Modules inside it whose parameters stay whole."""
    device_id: int | torch.device | None = None
    """Handed to the library as it is. With None the module stays where it is."""

    def needs(self) -> set[Capability]:
        return self.options.needs() | _asked(
            {
                Capability.WRAP: True,
                Capability.IGNORED_MODULES: self.ignored,
                Capability.DEVICE_ID: self.device_id is not None,
            }
        )


@dataclass(frozen=True, kw_only=True)
class SummonRequest:
    """The arguments of one `Sharded.summon`."""

    unit: str = ""
    """The path of the unit to make whole; the root's is empty."""
    recurse: bool = True
    """Make the units nested in it whole too."""
    writeback: bool = False
    """Keep edits on exit, instead of discarding them."""
    rank0_only: bool = False
    """Gather on the group's first rank alone."""
    offload_to_cpu: bool = False
    """Put the whole parameters on the CPU."""
    with_grads: bool = False
    """Give each parameter its whole gradient, if it has one."""

    def needs(self) -> set[Capability]:
        return _asked(
            {
                Capability.SUMMON: True,
                Capability.SUMMON_UNIT: self.unit,
                Capability.SUMMON_NON_RECURSIVE: not self.recurse,
                Capability.SUMMON_WRITEBACK: self.writeback,
                Capability.SUMMON_RANK0_ONLY: self.rank0_only,
                Capability.SUMMON_OFFLOAD: self.offload_to_cpu,
                Capability.SUMMON_GRADS: self.with_grads,
            }
        )
