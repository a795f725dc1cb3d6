"""What scenarios avoid for a known deviation that has no `avoid` of its own."""

from __future__ import annotations

from fsdp_conformance.harness.spec.scenario_features import ScenarioFeature as F

_BY_CLAUSE = {
    "precision.single_rank": (F.LOW_PRECISION_REDUCTION_ON_ONE_RANK,),
    "precision.frozen_weights": (F.FROZEN_IN_LOW_PRECISION,),
    "hybrid.one_shard": (F.ONE_RANK_PER_REPLICA,),
    "train.unused_parameters_rest": (F.UNUSED_WITH_OPTIMIZER_STATE,),
    "train.unused_units_offload": (F.SKIP_OFFLOADED,),
    "train.idle_without_sharding": (F.SKIP_WITHOUT_SHARDING,),
    "state.after_idle_prefetch": (F.SKIP_PREFETCHED,),
    "train.checkpointing_options": (F.CHECKPOINT_AROUND_UNIT,),
    "train.reentrant_part": (F.REENTRANT_PART_OF_UNIT,),
    "train.reentrant_twice": (F.REENTRANT_TWICE,),
    "train.reuse_options": (F.REUSE_OF_CAST_UNIT,),
    "train.forward_before_step": (F.FORWARD_BEFORE_STEP,),
    "train.abandoned_forward_options": (F.ABANDONED_FORWARD,),
    "train.separate_backwards": (F.SEPARATE_BACKWARDS,),
    "train.evaluation_options": (F.EVALUATION_FIRST_OFFLOADED,),
    "train.evaluation_before_recompute": (F.EVALUATION_BEFORE_RECOMPUTE,),
    "train.freeze_later": (F.FREEZE_WITH_OPTIMIZER_STATE,),
    "train.freeze_after_evaluation": (F.FREEZE_WHILE_GATHERED,),
    "train.thaw_after_start": (F.THAW_INITIALLY_FROZEN,),
    "train.thaw_in_low_precision": (F.THAW_IN_LOW_PRECISION,),
    "accumulate.offload": (F.ACCUMULATE_OFFLOADED,),
    "accumulate.one_element": (F.ACCUMULATE_ONE_ELEMENT,),
    "accumulate.changing_parameters": (F.NO_SYNC_CHANGING_PARAMETERS,),
    "accumulate.unit_left_out": (F.SKIP_AFTER_NO_SYNC,),
    "hybrid.accumulation": (F.HYBRID_ACCUMULATION,),
    "hybrid.changing_parameters": (F.HYBRID_CHANGING_PARAMETERS,),
    "clip.missing_gradients": (F.CLIP_BY_INFINITY_NORM,),
    "clip.after_evaluation": (F.CLIP_AFTER_FORWARD,),
    "summon.inner_first": (F.SUMMON_INNER_FIRST,),
    "summon.inner_first_frees": (F.SUMMON_INNER_FIRST,),
    "state.reading_before_backward": (F.READ_BEFORE_BACKWARD,),
    "state.reading_before_recompute": (F.READ_BEFORE_RECOMPUTE,),
    "state.saving_before_backward": (F.SAVE_SHARDS_BEFORE_BACKWARD,),
    "state.saving_before_first_step": (F.SAVE_OPTIMIZER_BEFORE_STEP,),
    "state.resume_empty_shards": (F.SAVE_EMPTY_SHARD,),
    "state.load": (F.LOAD_OFFLOADED,),
    "state.load_after_evaluation": (F.LOAD_AFTER_FORWARD,),
    "state.load_shards_after_evaluation": (F.LOAD_SHARDS_AFTER_FORWARD,),
    "state.load_shards_after_freezing": (F.LOAD_SHARDS_AFTER_FREEZING,),
    "state.resume_unused": (F.LOAD_OPTIMIZER_OF_UNUSED,),
    "state.resume_stateless": (F.LOAD_OPTIMIZER_WITHOUT_STATE,),
}
_FOR_OLDER_FILES = {
    "train.steps[nested-adam-w2]": (F.ADAM,),
    "precision.master_weights[bf16-resident-w2]": (F.MIXED_PRECISION,),
    "train.outside_modules": (F.FROZEN_ROOT, F.NO_SYNC_WHILE_FROZEN),
    "rewrap.same_output": (F.EMPTY_UNIT_OFFLOADED,),
    "train.unused_units[used-at-first-w2]": (F.UNUSED_UNIT,),
    "hybrid.changing_parameters[other-w2]": (F.HYBRID_NO_SYNC,),
    "summon.writeback[outer-offload-fresh-w2]": (F.WRITEBACK_OFFLOADED,),
    "state.saving_changes_nothing[whole-w2]": (F.SAVE_WHOLE_ADAM,),
    "train.unused_units[used-later-w2]": (F.LOAD_SHARDS_BEFORE_FORWARD,),
}
"""These ids are not about their features. Files from before `avoid` rely on them; add none."""

AVOIDED_BY_DEFAULT: dict[str, tuple[F, ...]] = _BY_CLAUSE | _FOR_OLDER_FILES
