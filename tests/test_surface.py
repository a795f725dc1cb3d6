"""docs/surface.md leaves out no public call, and names only clauses that exist."""

import inspect
import re

import torch
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import StateDictOptions
from torch.distributed.fsdp import wrap

from fsdp_conformance.harness.spec.clauses import AREAS, catalogue
from support import ROOT

NAMED = set(re.findall(r"`([^`]+)`", (ROOT / "docs/surface.md").read_text()))


def test_every_public_call_has_a_row():
    wrapper = fsdp.FullyShardedDataParallel
    names = {*torch.optim.__all__, *torch.nn.utils.__all__, *fsdp.__all__, *wrap.__all__}
    for owner in (torch.nn.Module, torch.optim.Optimizer, wrapper, fsdp.FSDPModule):
        names.update(name for name in vars(owner) if inspect.isroutine(getattr(owner, name)))
    policies = (fsdp.MixedPrecision, fsdp.MixedPrecisionPolicy, fsdp.CPUOffloadPolicy)
    for call in (
        wrapper,
        wrapper.summon_full_params,
        fsdp.fully_shard,
        StateDictOptions,
        *policies,
    ):
        names.update(inspect.signature(call).parameters)
    assert sorted(name for name in names - NAMED if not name.startswith("_")) == []


def test_every_clause_that_it_names_exists():
    clauses = {name for name in NAMED if re.fullmatch(rf"({'|'.join(AREAS)})\.\w+", name)}
    assert len(clauses) > 100
    assert clauses - {each.id for each in catalogue()} == set()
