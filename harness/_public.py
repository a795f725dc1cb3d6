"""What `fsdp_conformance.harness` exports."""

from fsdp_conformance.harness.adapter.base import (
    Adapter,
    LoopAdapter,
    Loss,
    ReductionHook,
    Sharded,
    StateKind,
)
from fsdp_conformance.harness.adapter.capabilities import Capability, Situation, Wording
from fsdp_conformance.harness.adapter.derived_grads import GradsFromStep
from fsdp_conformance.harness.adapter.loop import Loop
from fsdp_conformance.harness.adapter.module import ShardedModule
from fsdp_conformance.harness.adapter.parallelism import (
    Axis,
    Pipeline,
    Schedule,
    Split,
    TensorParallel,
)
from fsdp_conformance.harness.adapter.recipe import (
    AlwaysPolicy,
    ClassPolicy,
    Compile,
    OptimizerFactory,
    Options,
    ParameterGroup,
    Policy,
    Precision,
    Prefetch,
    Recipe,
    SizePolicy,
    Strategy,
    SummonRequest,
    Wrapping,
)
from fsdp_conformance.harness.adapter.settings import AdapterSettings
from fsdp_conformance.harness.devices.base import Device, Granularity, Inventory
from fsdp_conformance.harness.devices.generic import GenericDevice
from fsdp_conformance.harness.probes.collectives import record_collectives
from fsdp_conformance.harness.probes.forward import ForwardProbe, Seen, probe_forward
from fsdp_conformance.harness.probes.host_memory import HostMeter
from fsdp_conformance.harness.probes.memory import Meter
from fsdp_conformance.harness.probes.model import ModelProbe
from fsdp_conformance.harness.probes.streams import RaceCheck, expose_races
from fsdp_conformance.harness.probes.tensors import has_storage
from fsdp_conformance.harness.protocol.collective import Collective
from fsdp_conformance.harness.search.space import Conditions, Space, searching
from fsdp_conformance.harness.signals import NotRun, Refused
from fsdp_conformance.harness.spec.clauses import Level, clause, min_world_size, world_size
from fsdp_conformance.harness.spec.combinations import pairwise
from fsdp_conformance.harness.spec.effects import Effect
from fsdp_conformance.harness.spec.profiles import Profile
from fsdp_conformance.harness.spec.scenario_features import ScenarioFeature
from fsdp_conformance.harness.testing.compare import (
    assert_close,
    assert_same_tensors,
    is_mismatch,
    precondition,
)
from fsdp_conformance.harness.testing.loop_trial import LoopTrial
from fsdp_conformance.harness.testing.optimizers import adam, adamw, momentum, sgd
from fsdp_conformance.harness.testing.testcase import TestCase
from fsdp_conformance.harness.testing.trial import Pass, Trial, default_loss
from fsdp_conformance.harness.testing.world import World

Summon = SummonRequest
"""Its earlier name."""

__all__ = [
    "Adapter",
    "AdapterSettings",
    "AlwaysPolicy",
    "Axis",
    "Capability",
    "ClassPolicy",
    "Collective",
    "Compile",
    "Conditions",
    "Device",
    "Effect",
    "ForwardProbe",
    "GenericDevice",
    "GradsFromStep",
    "Granularity",
    "HostMeter",
    "Inventory",
    "Level",
    "Loop",
    "LoopAdapter",
    "LoopTrial",
    "Loss",
    "Meter",
    "ModelProbe",
    "NotRun",
    "OptimizerFactory",
    "Options",
    "ParameterGroup",
    "Pass",
    "Pipeline",
    "Policy",
    "Precision",
    "Prefetch",
    "Profile",
    "RaceCheck",
    "Recipe",
    "ReductionHook",
    "Refused",
    "ScenarioFeature",
    "Schedule",
    "Seen",
    "Sharded",
    "ShardedModule",
    "Situation",
    "SizePolicy",
    "Space",
    "Split",
    "StateKind",
    "Strategy",
    "Summon",
    "SummonRequest",
    "TensorParallel",
    "TestCase",
    "Trial",
    "Wording",
    "World",
    "Wrapping",
    "adam",
    "adamw",
    "assert_close",
    "assert_same_tensors",
    "clause",
    "default_loss",
    "expose_races",
    "has_storage",
    "is_mismatch",
    "min_world_size",
    "momentum",
    "pairwise",
    "precondition",
    "probe_forward",
    "record_collectives",
    "searching",
    "sgd",
    "world_size",
]
