"""Libraries that differ from torch's FSDP in ways that are no faults."""

import pytest

from support import SUITE, run_pytest, write

LIBRARIES = """
    import dataclasses, warnings
    import torch
    from fsdp_conformance.adapters.torch_fsdp1 import TorchAdapter
    from fsdp_conformance.adapters.torch_fsdp2 import Fsdp2Adapter
    from fsdp_conformance.harness import ClassPolicy, SizePolicy
    from tinyfsdp.adapter import TinyAdapter, TinySharded

    class Sums(Fsdp2Adapter):
        gradient_reduction = "sum"

        def manage(self, root, recipe):
            sharded = super().manage(root, recipe)
            for unit in () if recipe.options.gradient_divisor else sharded.units.values():
                unit.set_gradient_divide_factor(1.0)
                unit.set_force_sum_reduction_for_comms(True)
            return sharded

    class OnlySaysSo(TinyAdapter):
        gradient_reduction = "sum"

    class EarlyMoments(TinyAdapter):
        def shard(self, recipe):
            sharded = TinySharded(recipe)
            for weight in sharded.optimizer.param_groups[0]["params"]:
                if "betas" in sharded.optimizer.defaults:
                    zeros = {key: torch.zeros_like(weight) for key in ("exp_avg", "exp_avg_sq")}
                    sharded.optimizer.state[weight] = {"step": torch.tensor(0.0), **zeros}
            return sharded

    class RoundsMasters(TinyAdapter):
        def shard(self, recipe):
            def build():
                model, precision = recipe.model(), recipe.options.precision
                for weight in model.parameters():
                    weight.data.copy_(weight.data.to(precision and precision.param))
                return model

            return TinySharded(dataclasses.replace(recipe, model=build))

    class OwnRules(TorchAdapter):
        wording = {key: w for key, w in TorchAdapter.wording.items() if w.kind != UserWarning}

        def shard(self, recipe):
            units = recipe.units
            if units == ClassPolicy((torch.nn.Conv1d,)):
                raise ValueError("the model has no Conv1d")
            if isinstance(units, SizePolicy):
                units = SizePolicy(units.min_params + 1)
            elif recipe.ignored:
                units = tuple(each for each in units if not each.startswith(recipe.ignored))
            return super().shard(dataclasses.replace(recipe, units=units))

        def wrap(self, module, wrapping):
            with warnings.catch_warnings(action="ignore"):
                return super().wrap(module, wrapping)
"""
AVOIDED = {"Sums": {("parallel.experts_one_shard", "unexpected-pass")}}
"""The known deviations that these libraries inherit, and do not have."""


def failing(folder, adapter, clauses, *args):
    write(folder, libraries=LIBRARIES)
    impl = f"--fsdp-impl=libraries.py:{adapter}"
    chosen = f"--fsdp-clause={clauses}"
    run = run_pytest(folder, *SUITE, impl, chosen, "--fsdp-no-confirm", *args, timeout=3600)
    assert run.code in (0, 1), run.output
    good = ("passed", "unsupported", "known-deviation")
    found = {(c["clause"], c["status"]) for c in run.cases.values() if c["status"] not in good}
    return {clause for clause, _ in found - AVOIDED.get(adapter, set())}


@pytest.mark.rare
def test_a_library_may_sum_gradients_but_must_do_as_it_says(tmp_path):
    clauses = (
        "train.evaluation_options,train.outside_modules,precision.large_mean,state.resume_tied"
    )
    assert failing(tmp_path, "Sums", clauses, "--fsdp-world-size=3") == set()
    assert failing(tmp_path, "OnlySaysSo", "train.gradient_mean") == {"train.gradient_mean"}


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3])
def test_a_library_that_sums_passes_all_that_it_passes_with_the_mean(tmp_path, size):
    assert failing(tmp_path, "Sums", "*", f"--fsdp-world-size={size}") == set()


@pytest.mark.rare
def test_an_optimizer_may_have_its_moments_before_its_first_step(tmp_path):
    clauses = "wrap.memory_divided,memory.at_rest,memory.low_precision_masters"
    assert failing(tmp_path, "EarlyMoments", clauses) == set()


def test_rounded_masters_fail_one_clause(tmp_path):
    clauses = "precision.master_weights,precision.training,summon.values,accumulate.options"
    assert failing(tmp_path, "RoundsMasters", clauses) == {"precision.master_weights"}


def test_policies_and_warnings_need_not_be_torchs(tmp_path):
    clauses = "wrap.*_policy,memory.unmatched_policy,ignored.contains_unit,device.stays_on_cpu"
    assert failing(tmp_path, "OwnRules", f"{clauses},device.id_without_index") == set()
