"""What a library may offer beyond the required part, and the situations that it must flag."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import Self


class CapabilityKind(StrEnum):
    FEATURE = "feature"
    """Something that a user can ask for. Lacking it is a limit of the library."""
    TRAIT = "trait"
    """One of several right ways to behave. Declaring it adds clauses; lacking it is no limit."""
    WAIVER = "waiver"
    """It loosens a bound, so the verdict names it."""


class _Documented(StrEnum):
    """A name with a sentence that goes into the specification."""

    meaning: str

    def __new__(cls, value: str, meaning: str = "") -> Self:
        member = str.__new__(cls, value)
        member._value_ = value
        member.meaning = meaning
        return member


class Capability(_Documented):
    """What an adapter can declare. Cases that need an undeclared one are unsupported."""

    @property
    def kind(self) -> CapabilityKind:
        if self in _WAIVERS:
            return CapabilityKind.WAIVER
        return CapabilityKind.TRAIT if self in _TRAITS else CapabilityKind.FEATURE

    WRAP = "wrap", "Modules can be wrapped one at a time: `Adapter.wrap` and `Adapter.manage`."
    REWRAP = "rewrap", "A module that has been trained can be wrapped again in a new root."
    SIZE_POLICY = "size_policy", "Units can be chosen by a `SizePolicy`."
    CLASS_POLICY = "class_policy", "Units can be chosen by a `ClassPolicy`."
    ALWAYS_POLICY = "always_policy", "Every module can be made a unit by an `AlwaysPolicy`."
    OWN_POLICIES = (
        "own_policies",
        "The library itself applies a policy, so it can tell when one matches nothing.",
    )
    IGNORED_MODULES = "ignored_modules", "The modules in `ignored` are left to their owner."
    REFUSES_IGNORED_UNIT = (
        "refuses_ignored_unit",
        "What is ignored is named by module, and the library checks that none of them is a unit.",
    )
    LOCAL_PARAMETERS = (
        "local_parameters",
        "`Sharded.local_parameters` shows what this rank holds of a unit.",
    )
    FLAT_LAYOUT = (
        "flat_layout",
        "A unit's parameters are joined in order, padded, and cut into equal shards.",
    )
    FREES_ROOT = "frees_root", "The root is freed after its forward, like any other unit."
    KEEPS_ROOT_GATHERED = (
        "keeps_root_gathered",
        "The root stays gathered from its forward until its backward.",
    )
    GRADIENT_BUFFER = (
        "gradient_buffer",
        "A rank keeps its share of the gradients in a buffer that `zero_grad` does not free. "
        "Memory bounds then count that share even while there are no gradients.",
    )
    UNWRAPPED_ROOT = "unwrapped_root", "Units can lie side by side under a root that is none."
    UNIT_GROUPS = "unit_groups", "A unit can have a process group of its own."
    UNIT_OPTIONS = "unit_options", "A unit can have a precision and a strategy of its own."
    JOINED_UNITS = "joined_units", "Several modules can be gathered and freed as one unit."
    SUBGROUP = "subgroup", "`Recipe.group` can be a part of the world."
    MESH = "mesh", "`Recipe.mesh` can place that group in a mesh with further dimensions."
    ROOT_MODULE = (
        "root_module",
        "`Sharded.root_module` gives the module that users hold. Its parameters are those that the "
        "optimizer steps, with their gradients, and a loss's own `backward` is enough.",
    )
    FORWARD_METHODS = (
        "forward_methods",
        "The methods in `Recipe.methods` gather their unit as `forward` does.",
    )
    TUNINGS = (
        "tunings",
        "`Adapter.tunings` names settings of the library's own, which must change no result.",
    )

    SHARD_GRAD_OP = "shard_grad_op", "Units can stay gathered from forward until backward."
    NO_SHARD = "no_shard", "The model can be replicated without sharding."
    HYBRID = "hybrid", "The model can be sharded within groups and replicated across them."
    PREFETCH_OFF = "prefetch_off", "Prefetching can be turned off."
    BACKWARD_PREFETCH = "backward_prefetch", "The next unit of backward can be gathered early."
    FORWARD_PREFETCH = "forward_prefetch", "The next unit of forward can be gathered early."
    UNSHARD = "unshard", "`Sharded.unshard` and `reshard` gather and free a unit by hand."
    KEEP_GATHERED = (
        "keep_gathered",
        "`Sharded.keep_gathered` leaves units gathered from one backward to the next forward.",
    )
    RECOVERY = "recovery", "`Sharded.recover` makes a model usable after a pass that raised."

    UNIT_PARAMETER_GROUPS = (
        "unit_parameter_groups",
        "Whole units can have optimizer settings of their own.",
    )
    PARAMETER_GROUPS = "parameter_groups", "Any parameter can have optimizer settings of its own."
    PARTLY_FROZEN = "partly_frozen", "One unit can hold both frozen and trainable parameters."
    FREEZE_LATER = "freeze_later", "`Sharded.set_trainable` freezes or thaws a unit at any time."
    LATE_OPTIMIZER = "late_optimizer", "`Sharded.rebuild_optimizer` works after the model has run."
    REENTRANT_CHECKPOINT = (
        "reentrant_checkpoint",
        "The model can use `torch.utils.checkpoint` with `use_reentrant=True`.",
    )
    ACTIVATION_CHECKPOINTING = (
        "activation_checkpointing",
        "The library can be told to recompute each inner unit in backward.",
    )
    REDUCTION_HOOK = "reduction_hook", "`Sharded.reduce_with` replaces the gradients' reduction."
    NO_SYNC = "no_sync", "`Sharded.no_sync` accumulates gradients without reducing them."
    NO_REPLICA_SYNC = (
        "no_replica_sync",
        "`Sharded.no_replica_sync` puts off only the reduction across replicas.",
    )
    CLIP = "clip", "`Sharded.clip_grad_norm` clips by the norm of all gradients."
    PLAIN_CLIP = (
        "plain_clip",
        "The functions of `torch.nn.utils` find the norm of all gradients from the root module's "
        "parameters.",
    )
    GRADIENT_DIVISOR = "gradient_divisor", "The ranks' sum can be divided by a given number."
    STEP_IN_BACKWARD = (
        "step_in_backward",
        "`Sharded.step_in_backward` steps each parameter as soon as its gradient is reduced.",
    )

    STATE_DICT = "state_dict", "`Sharded.state_dict` gives the library's own full state dict."
    RANK0_STATE_DICT = (
        "rank0_state_dict",
        "`Sharded.rank0_state_dict` gives the full state on rank 0 alone, on the CPU.",
    )
    LOAD_STATE_DICT = "load_state_dict", "`Sharded.load_state_dict` takes a plain model's state."
    PARTIAL_STATE = (
        "partial_state",
        "`Sharded.trainable_state_dict` leaves out frozen parameters, and `load_partial_state` "
        "takes a state with gaps.",
    )
    BROADCAST_LOAD = (
        "broadcast_load",
        "`Sharded.load_from_rank0` takes a state that only rank 0 has.",
    )
    OPTIMIZER_STATE = (
        "optimizer_state",
        "`Sharded.optimizer_state` and `load_optimizer_state` handle the whole optimizer state.",
    )
    SHARDED_CHECKPOINT = (
        "sharded_checkpoint",
        "`Sharded.save_shards` and `load_shards` write and read each rank's part.",
    )
    WHOLE_CHECKPOINT = (
        "whole_checkpoint",
        "`Sharded.save_whole` and `load_whole` write and read an unsharded checkpoint, which "
        "`Adapter.read_whole` opens without the library.",
    )
    LIVE_SHARDS = (
        "live_shards",
        "`Sharded.live_shards` gives a sharded state dict that follows the model as it trains.",
    )
    RESHARD_WORLD = "reshard_world", "A sharded checkpoint loads at another world size."
    RESHARD_UNITS = "reshard_units", "A sharded checkpoint loads under another wrapping."
    STATE_DICT_CONFIG = (
        "state_dict_config",
        "`Sharded.configure_state_dict` pairs a kind of state dict with a config object.",
    )

    SUMMON = "summon", "`Sharded.summon` makes the model's parameters whole for a while."
    SUMMON_UNIT = "summon_unit", "A summon can name an inner unit."
    SUMMON_NON_RECURSIVE = "summon_non_recursive", "A summon can leave nested units sharded."
    SUMMON_WRITEBACK = "summon_writeback", "Edits made in a summon can be written back."
    SUMMON_RANK0_ONLY = "summon_rank0_only", "A summon can gather on rank 0 alone."
    SUMMON_OFFLOAD = "summon_offload", "A summon can put the whole parameters on the CPU."
    SUMMON_GRADS = "summon_grads", "A summon can show the whole gradients too."
    SUMMON_COMPUTE_COPY = (
        "summon_compute_copy",
        "Under mixed precision a summon shows the copy that forward computes with, in its dtype, "
        "and not the master weights.",
    )
    SUMMON_IN_PASS = (
        "summon_in_pass",
        "A unit that is not in use can be summoned during forward and backward. No refusal is "
        "asked for then.",
    )
    SUMMON_NAMES = (
        "summon_names",
        "In a summon, `Sharded.named_parameters` and `named_buffers` use the original names.",
    )

    DEVICE_ID = "device_id", "`Wrapping.device_id` says where a module is moved to."
    CPU_INIT = "cpu_init", "Without `device_id` a module is sharded on the CPU, to be moved later."
    MOVES_INPUTS = "moves_inputs", "The root moves CPU inputs to its device."
    SYNC_MODULE_STATES = "sync_module_states", "Rank 0's state can be broadcast at the start."
    NO_DEFAULT_SYNC = "no_default_sync", "Nothing is broadcast at the start unless asked for."
    META_INIT = "meta_init", "A model on the meta device is materialised as it is sharded."
    DEFERRED_INIT = "deferred_init", "`Recipe.initialise` fills in a model on the meta device."
    INITIAL_STATE = (
        "initial_state",
        "A model on the meta device can take its values from `Recipe.initial_state`, which only "
        "rank 0 has.",
    )
    RANK0_LOADING = (
        "rank0_loading",
        "Only rank 0's model needs values. The others' parameters can be on the meta device.",
    )
    CPU_TRAINING = (
        "cpu_training",
        "Beside an accelerator, `Recipe.device` can be the CPU, with a group over gloo.",
    )
    LOW_MEMORY_START = "low_memory_start", "A CPU model goes to the device one unit at a time."
    LOW_PRECISION_MASTERS = (
        "low_precision_masters",
        "A model that is built in a 16-bit dtype is stored and stepped in it.",
    )
    CPU_OFFLOAD = "cpu_offload", "Shards and their gradients can live on the CPU."

    MIXED_PRECISION = "mixed_precision", "Forward and backward can run in `Precision.param`."
    TRUE_PRECISION = (
        "true_precision",
        "The library can cast a model to `Options.true_precision`, and store and step it there.",
    )
    CASTS_INPUTS = "casts_inputs", "The root casts floating-point inputs to `Precision.param`."
    REDUCE_DTYPE = "reduce_dtype", "Gradients can be reduced in a dtype of their own."
    BUFFER_DTYPE = "buffer_dtype", "Buffers can be cast to `Precision.buffer`."
    OUTPUT_DTYPE = "output_dtype", "Units can cast their results to `Precision.output`."
    UNCAST_INPUTS = "uncast_inputs", "Units can be told to leave the dtypes of their inputs alone."
    AUTOCAST = "autocast", "Forward can run under `torch.autocast`."
    LOSS_SCALING = "loss_scaling", "The loss can be scaled dynamically: `Options.loss_scale`."
    BATCH_NORM_FULL_PRECISION = (
        "batch_norm_full_precision",
        "Under a wrap policy and mixed precision, each batch norm is a unit in full precision.",
    )

    TENSOR_PARALLEL = (
        "tensor_parallel",
        "Layers can be split over a further dimension of the mesh, and those parts be sharded.",
    )
    SEQUENCE_PARALLEL = (
        "sequence_parallel",
        "Between split layers, each of their ranks can hold only a part of the sequence.",
    )
    EXPERT_PARALLEL = (
        "expert_parallel",
        "Experts can be dealt out among the data-parallel ranks, and sharded over those that have "
        "the same.",
    )
    PIPELINE_PARALLEL = (
        "pipeline_parallel",
        "`Sharded.run_schedule` passes microbatches through sharded stages, one on each rank.",
    )
    INTERLEAVED_STAGES = (
        "interleaved_stages",
        "A rank can have several stages, under the interleaved and the zero-bubble schedule.",
    )
    CONTEXT_PARALLEL = (
        "context_parallel",
        "`Sharded.split_context` divides a sequence among ranks, and attention spans the parts.",
    )
    SHARD_DIMENSIONS = (
        "shard_dimensions",
        "A parameter can be cut along another dimension than its first, if that divides evenly.",
    )
    PARTIAL_RESHARD = (
        "partial_reshard",
        "From forward to backward, a unit can stay divided among `Options.reshard_to` ranks.",
    )
    ASYNC_SAVE = (
        "async_save",
        "`Sharded.start_saving` writes a sharded checkpoint while training goes on.",
    )

    COMPILED_UNITS = "compiled_units", "Each inner unit can be compiled by itself."
    COMPILED_MODEL = "compiled_model", "The sharded model can be compiled as a whole."
    ONLY_COMPILED = (
        "only_compiled",
        "The library compiles every model, asked or not. No probe can look into its forward, so "
        "the cases that have to are `not-run`.",
    )

    TENSOR_SUBCLASSES = (
        "tensor_subclasses",
        "A parameter can be a tensor subclass that says how it is gathered, with the methods "
        "`fsdp_pre_all_gather` and `fsdp_post_all_gather`.",
    )
    PACKED_WEIGHTS = (
        "packed_weights",
        "A frozen floating-point parameter can hold packed codes, of which every bit is kept.",
    )
    INTEGER_WEIGHTS = "integer_weights", "A frozen parameter can have an integer dtype."

    FIT = "fit", "`Adapter.fit` runs a whole `Loop` in the library's own way."
    CLIP_VALUE = "clip_value", "A `Loop` can clip each element of the gradients."


_TRAITS = {
    Capability.OWN_POLICIES,
    Capability.REFUSES_IGNORED_UNIT,
    Capability.FLAT_LAYOUT,
    Capability.FREES_ROOT,
    Capability.KEEPS_ROOT_GATHERED,
    Capability.PLAIN_CLIP,
    Capability.SUMMON_IN_PASS,
    Capability.MOVES_INPUTS,
    Capability.NO_DEFAULT_SYNC,
    Capability.CASTS_INPUTS,
    Capability.BATCH_NORM_FULL_PRECISION,
}
_WAIVERS = {Capability.GRADIENT_BUFFER, Capability.SUMMON_COMPUTE_COPY, Capability.ONLY_COMPILED}


def select(kind: CapabilityKind, names: Iterable[str]) -> list[str]:
    """Those of one kind. A name from a later release counts as a feature."""
    kinds = {each.value: each.kind for each in Capability}
    return [name for name in names if kinds.get(name, CapabilityKind.FEATURE) == kind]


NEED_AN_ACCELERATOR = frozenset(
    {
        Capability.DEVICE_ID,
        Capability.CPU_INIT,
        Capability.CPU_TRAINING,
        Capability.MOVES_INPUTS,
        Capability.SYNC_MODULE_STATES,
        Capability.CPU_OFFLOAD,
        Capability.RANK0_LOADING,
        Capability.SUMMON_OFFLOAD,
        Capability.CONTEXT_PARALLEL,
    }
)
"""Capabilities that mean nothing when the CPU is the only device."""


class Situation(_Documented):
    """Something that a clause requires the library to refuse, or to warn about."""

    REWRAP_WITH_OUTER_PARAMETERS = (
        "rewrap_with_outer_parameters",
        "Refusal: a trained module with parameters outside its inner unit is wrapped again.",
    )
    IGNORED_UNIT = "ignored_unit", "Refusal: a unit is named as an ignored module."
    SUMMON_RANK0_WRITEBACK = (
        "summon_rank0_writeback",
        "Refusal: a summon asks for both `rank0_only` and `writeback`.",
    )
    SUMMON_IN_FORWARD = "summon_in_forward", "Refusal: a summon starts during forward."
    SUMMON_IN_BACKWARD = "summon_in_backward", "Refusal: a summon starts during backward."
    DEVICE_CONFLICT = (
        "device_conflict",
        "Refusal: `device_id` contradicts the device that the module is bound to.",
    )
    WRONG_STATE_CONFIG = (
        "wrong_state_config",
        "Refusal: one kind of state dict is given the config of another.",
    )
    STATE_MISMATCH = (
        "state_mismatch",
        "Refusal: a state to load lacks a tensor, has one too many, or has one of another shape.",
    )
    TIED_ACROSS_UNITS = (
        "tied_across_units",
        "Refusal: one parameter belongs to two units.",
    )
    MIXED_DTYPES = "mixed_dtypes", "Refusal: the parameters of one unit differ in dtype."
    UNMATCHED_POLICY = "unmatched_policy", "Refusal or warning: a class policy matches no module."
    UNUSUAL_PARAMETER = (
        "unusual_parameter",
        "Refusal: a parameter has no dimension or no element, is not contiguous, holds "
        "integers, or has a hook or a `grad_dtype`.",
    )
    OUTSIDE_UNIT = "outside_unit", "Refusal: a parameter is used outside its unit's forward."
    INNER_UNIT_CALLED = "inner_unit_called", "Refusal: an inner unit is called outside the root."
    CONVERSION = "conversion", "Refusal: a sharded module is given another dtype or device."
    COPY = "copy", "Refusal: a sharded module is copied."
    UNSUITED_OPTIMIZER = (
        "unsuited_optimizer",
        "Refusal: an optimizer needs whole parameters, or an operator that the shards lack.",
    )
    UNEVEN_SUBCLASS = (
        "uneven_subclass",
        "Refusal: a tensor subclass does not divide evenly among the ranks.",
    )
    DEVICE_WITHOUT_INDEX = "device_without_index", "Warning: `device_id` has no index."
    MODULE_ON_CPU = "module_on_cpu", "Warning: a CPU module is wrapped without `device_id`."


REFUSALS = {
    Situation.IGNORED_UNIT: (Capability.REFUSES_IGNORED_UNIT,),
    Situation.SUMMON_RANK0_WRITEBACK: (Capability.SUMMON_RANK0_ONLY, Capability.SUMMON_WRITEBACK),
    Situation.SUMMON_IN_FORWARD: (Capability.SUMMON,),
    Situation.SUMMON_IN_BACKWARD: (Capability.SUMMON,),
    Situation.STATE_MISMATCH: (Capability.LOAD_STATE_DICT,),
    Situation.WRONG_STATE_CONFIG: (Capability.STATE_DICT_CONFIG,),
}
"""The capabilities that together oblige a library to refuse a situation."""
IN_PASS = (Situation.SUMMON_IN_FORWARD, Situation.SUMMON_IN_BACKWARD)
"""Those that `summon_in_pass` frees it from."""


@dataclass(frozen=True)
class Wording:
    """How a library words one `Situation`."""

    kind: type[Exception] | tuple[type[Exception], ...]
    """The exception's class, or the warning's category."""
    pattern: str
    """A regular expression that is searched for in the message."""

    def matches(self, raised: BaseException) -> bool:
        return isinstance(raised, self.kind) and re.search(self.pattern, str(raised)) is not None
