"""What `fsdp_conformance.harness` exports."""

from fsdp_conformance.harness.adapter.base import Adapter, ReductionHook, Sharded, StateKind
from fsdp_conformance.harness.adapter.capabilities import Capability, Situation, Wording
from fsdp_conformance.harness.adapter.derived_grads import GradsFromStep
from fsdp_conformance.harness.adapter.module import ShardedModule
from fsdp_conformance.harness.adapter.recipe import (
    AlwaysPolicy,
    ClassPolicy,
    OptimizerFactory,
    Options,
    ParameterGroup,
    Policy,
    Precision,
    Prefetch,
    Recipe,
    SizePolicy,
    Strategy,
    Summon,
    Wrapping,
)
from fsdp_conformance.harness.clauses import Level, clause, min_world_size, world_size
from fsdp_conformance.harness.combinations import pairwise
from fsdp_conformance.harness.judge.compare import assert_close, assert_same_tensors, precondition
from fsdp_conformance.harness.judge.optimizers import adam, adamw, momentum, sgd
from fsdp_conformance.harness.judge.trial import Pass, Trial, default_loss
from fsdp_conformance.harness.probes.collectives import record_collectives
from fsdp_conformance.harness.probes.forward import ForwardProbe, Seen
from fsdp_conformance.harness.probes.memory import Meter
from fsdp_conformance.harness.probes.model import ModelProbe
from fsdp_conformance.harness.probes.streams import RaceCheck, expose_races
from fsdp_conformance.harness.probes.tensors import has_storage
from fsdp_conformance.harness.search.space import Conditions, Space, searching
from fsdp_conformance.harness.signals import NotRun, Refused
from fsdp_conformance.harness.testcase import TestCase
from fsdp_conformance.harness.wire import Collective
from fsdp_conformance.harness.world import World

__all__ = [
    "Adapter",
    "AlwaysPolicy",
    "Capability",
    "ClassPolicy",
    "Collective",
    "Conditions",
    "ForwardProbe",
    "GradsFromStep",
    "Level",
    "Meter",
    "ModelProbe",
    "NotRun",
    "OptimizerFactory",
    "Options",
    "ParameterGroup",
    "Pass",
    "Policy",
    "Precision",
    "Prefetch",
    "RaceCheck",
    "Recipe",
    "ReductionHook",
    "Refused",
    "Seen",
    "Sharded",
    "ShardedModule",
    "Situation",
    "SizePolicy",
    "Space",
    "StateKind",
    "Strategy",
    "Summon",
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
    "min_world_size",
    "momentum",
    "pairwise",
    "precondition",
    "record_collectives",
    "searching",
    "sgd",
    "world_size",
]
