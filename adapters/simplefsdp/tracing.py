"""Forward, loss and backward as one graph, as torchtitan's graph trainer runs them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torchtitan.experiments.graph_trainer import common_utils, make_fx_tracer
from torchtitan.experiments.graph_trainer.fsdp_passes import deduplicate_fsdp_unshard_chains_pass
from torchtitan.experiments.graph_trainer.remove_noop_passes import (
    canonicalize_graph_pass,
    eliminate_dead_code_pass,
    remove_parameter_gradient_markers_pass,
)
from torchtitan.experiments.graph_trainer.selective_activation_remat import (
    selective_activation_remat_pass,
)

from fsdp_conformance.adapters.simplefsdp.older_torch import tag_sac_policy
from fsdp_conformance.harness import Loop

SHIMS = (
    "loops go through the graph trainer's tracer and passes, without bucketing, inductor and "
    "CUDA graphs",
)
_PASSES = (
    remove_parameter_gradient_markers_pass,
    eliminate_dead_code_pass,
    canonicalize_graph_pass,
    deduplicate_fsdp_unshard_chains_pass,
    tag_sac_policy,
    selective_activation_remat_pass,
)


def train(model: nn.Module, optimizer: torch.optim.Optimizer, loop: Loop) -> None:
    gradients = _traced(model, loop)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    for number, batch in enumerate(loop.batches, 1):
        common_utils.accumulate_param_grads_(weights, gradients(*batch))
        if number % loop.accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()


def _traced(model: nn.Module, loop: Loop) -> Callable[..., Any]:
    def gradients(*batch: Tensor) -> Any:
        trainable = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
        loss = loop.loss(model(*batch)) / loop.accumulate
        return common_utils.compute_parameter_gradients(loss, trainable)

    common_utils.annotate_module_fqns(model)
    traced = make_fx_tracer.minimal_fx_tracer(gradients, module=model)(*loop.batches[0])
    for each in _PASSES:
        traced.gm = each(traced.gm, traced.example_inputs)
    run: Callable[..., Any] = make_fx_tracer.run_traced(traced, module=model)
    return run
