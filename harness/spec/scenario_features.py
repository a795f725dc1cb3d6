"""What a generated scenario can contain, and a known deviation can have it avoid."""

from __future__ import annotations

from enum import StrEnum
from typing import Self


class ScenarioFeature(StrEnum):
    """Users' files hold these names, so none is ever renamed."""

    meaning: str

    def __new__(cls, value: str, meaning: str = "") -> Self:
        member = str.__new__(cls, value)
        member._value_ = value
        member.meaning = meaning
        return member

    ADAM = "adam", "Adam and AdamW."
    FUSED_OPTIMIZER = "fused_optimizer", "AdamW in its fused implementation."
    RMSPROP = "rmsprop", "RMSprop."
    TUNING = "tuning", "Any of the adapter's tunings."
    CONTAINERS = "containers", "Modules that take and return a tuple or a dict."
    KEYWORD_CALL = "keyword_call", "Modules that are called with keywords alone."
    FORWARD_HOOK = "forward_hook", "Forward hooks that change an output."
    INFERENCE_MODE = "inference_mode", "An evaluation under `torch.inference_mode`."
    INFERENCE_MODE_FIRST = (
        "inference_mode_first",
        "The same, before every module has run with gradients.",
    )
    CHANGED_RATE = "changed_rate", "Changing the optimizer's rate."
    EDIT = "edit", "Changing the root module's weights or gradients in place."
    EDIT_AFTER_FORWARD = (
        "edit_after_forward",
        "Such a change, or a move, after a forward that no backward has followed.",
    )
    EDIT_OFFLOADED = "edit_offloaded", "Changing the weights in place, under offload."
    MOVE = "move", "Moving the model to the CPU and back."
    MOVE_OFFLOADED = "move_offloaded", "The same, under offload."
    MIXED_PRECISION = "mixed_precision", "Any precision but fp32."
    LOW_PRECISION_REDUCTION_ON_ONE_RANK = (
        "low_precision_reduction_on_one_rank",
        "Reducing in bf16 where a shard group has one rank.",
    )
    FROZEN_IN_LOW_PRECISION = "frozen_in_low_precision", "Frozen layers under mixed precision."
    ONE_RANK_PER_REPLICA = "one_rank_per_replica", "Hybrid sharding with one rank in each replica."
    FROZEN_ROOT = "frozen_root", "Frozen layers in the root unit."
    NO_SYNC_WHILE_FROZEN = "no_sync_while_frozen", "`no_sync` in a model with frozen layers."
    EMPTY_UNIT_OFFLOADED = (
        "empty_unit_offloaded",
        "A unit without parameters of its own, under offload.",
    )
    UNUSED_UNIT = "unused_unit", "A unit none of whose trainable parameters is used."
    UNUSED_WITH_OPTIMIZER_STATE = (
        "unused_with_optimizer_state",
        "Unused parameters under an optimizer with state.",
    )
    SKIP_OFFLOADED = "skip_offloaded", "Skipping a module under offload."
    SKIP_WITHOUT_SHARDING = "skip_without_sharding", "Skipping a module where nothing is sharded."
    SKIP_PREFETCHED = (
        "skip_prefetched",
        "A waiting forward that skips a module, with forward prefetch in low precision.",
    )
    CHECKPOINT_AROUND_UNIT = (
        "checkpoint_around_unit",
        "Non-reentrant checkpointing at or around a unit.",
    )
    REENTRANT_PART_OF_UNIT = (
        "reentrant_part_of_unit",
        "Reentrant checkpointing of a module that is no unit.",
    )
    REENTRANT_TWICE = "reentrant_twice", "Running a reentrant checkpoint twice before its backward."
    REUSE_OF_CAST_UNIT = (
        "reuse_of_cast_unit",
        "Running a unit twice before its backward, under mixed precision or offload.",
    )
    FORWARD_BEFORE_STEP = "forward_before_step", "A forward between the backward and the step."
    ABANDONED_FORWARD = (
        "abandoned_forward",
        "A forward without its backward: before freezing, or under mixed precision or offload.",
    )
    SEPARATE_BACKWARDS = (
        "separate_backwards",
        "A backward while another forward still waits for its own.",
    )
    EVALUATION_FIRST_OFFLOADED = (
        "evaluation_first_offloaded",
        "An evaluation as the first forward, under offload.",
    )
    EVALUATION_BEFORE_RECOMPUTE = (
        "evaluation_before_recompute",
        "An evaluation between a checkpointed forward and its backward.",
    )
    FREEZE_WITH_OPTIMIZER_STATE = (
        "freeze_with_optimizer_state",
        "Freezing a unit under an optimizer with state.",
    )
    FREEZE_WHILE_GATHERED = (
        "freeze_while_gathered",
        "Freezing or thawing after a forward that leaves units gathered.",
    )
    THAW_INITIALLY_FROZEN = (
        "thaw_initially_frozen",
        "Thawing in a model that was built with frozen layers.",
    )
    THAW_IN_LOW_PRECISION = "thaw_in_low_precision", "Thawing under mixed precision."
    ACCUMULATE_OFFLOADED = (
        "accumulate_offloaded",
        "A second backward before the step, under offload.",
    )
    ACCUMULATE_ONE_ELEMENT = (
        "accumulate_one_element",
        "Adding to the gradient of a parameter with one element.",
    )
    NO_SYNC_CHANGING_PARAMETERS = (
        "no_sync_changing_parameters",
        "Backward passes that use different parameters, after `no_sync`.",
    )
    SKIP_AFTER_NO_SYNC = "skip_after_no_sync", "Skipping a module after `no_sync`."
    HYBRID_ACCUMULATION = (
        "hybrid_accumulation",
        "A second backward before the step, with several replicas.",
    )
    HYBRID_CHANGING_PARAMETERS = (
        "hybrid_changing_parameters",
        "Backward passes that use different parameters, under hybrid sharding.",
    )
    HYBRID_NO_SYNC = "hybrid_no_sync", "`no_sync` with several replicas."
    CLIP_BY_INFINITY_NORM = "clip_by_infinity_norm", "Clipping by the infinity norm."
    CLIP_AFTER_FORWARD = "clip_after_forward", "Clipping after a forward that follows the backward."
    SUMMON_INNER_FIRST = "summon_inner_first", "Summoning an inner unit before any forward."
    WRITEBACK_OFFLOADED = "writeback_offloaded", "Editing in a summon, under offload."
    READ_BEFORE_BACKWARD = (
        "read_before_backward",
        "Saving or summoning between a forward and its backward.",
    )
    READ_BEFORE_RECOMPUTE = (
        "read_before_recompute",
        "The same, with checkpointing in low precision.",
    )
    SAVE_SHARDS_BEFORE_BACKWARD = (
        "save_shards_before_backward",
        "A sharded checkpoint between the first forward of a step and its backward.",
    )
    SAVE_OPTIMIZER_BEFORE_STEP = (
        "save_optimizer_before_step",
        "Saving the optimizer before its first step.",
    )
    SAVE_WHOLE_ADAM = "save_whole_adam", "Saving Adam's whole state."
    SAVE_EMPTY_SHARD = (
        "save_empty_shard",
        "A sharded checkpoint in which a rank has no row of some parameter.",
    )
    LOAD_OFFLOADED = "load_offloaded", "Loading under offload."
    LOAD_AFTER_FORWARD = (
        "load_after_forward",
        "Loading after a forward that no backward has followed.",
    )
    LOAD_SHARDS_AFTER_FORWARD = (
        "load_shards_after_forward",
        "The same, for a sharded checkpoint into the same model.",
    )
    LOAD_SHARDS_AFTER_FREEZING = (
        "load_shards_after_freezing",
        "Loading a sharded checkpoint after freezing or thawing.",
    )
    LOAD_SHARDS_BEFORE_FORWARD = (
        "load_shards_before_forward",
        "Loading a sharded checkpoint into units that have never run.",
    )
    LOAD_OPTIMIZER_OF_UNUSED = (
        "load_optimizer_of_unused",
        "Loading an optimizer with state where some parameter was unused.",
    )
    LOAD_OPTIMIZER_WITHOUT_STATE = (
        "load_optimizer_without_state",
        "Loading a whole optimizer state in which parameters have none.",
    )
