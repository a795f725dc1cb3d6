"""`torch.compile`, with the pass by which the library frees parameters after forward."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch._functorch.partitioners import min_cut_rematerialization_partition

from fsdp_conformance.adapters.simplefsdp.older_torch import tag_sac_policy

SHIMS = (
    "single calls go through torch.compile with the library's default memory policy, random "
    "draws are saved, and the graphs run without inductor",
)


def compiled(module: nn.Module) -> Callable[..., Any]:
    backend = aot_autograd(fw_compiler=boxed_nop, bw_compiler=boxed_nop, partition_fn=_partition)
    return torch.compile(module, backend=backend, dynamic=False)


def _partition(joint: fx.GraphModule, inputs: Sequence[Any], **more: Any) -> Any:
    """The policy tells backward's nodes by the mark that the library's own tracer gives them."""
    for node in joint.graph.nodes:
        node.meta["autograd_backward"] = node.meta.get("partitioner_tag") == "is_backward"
    saved = _readers_of_mutated_inputs(joint) | set(filter(_is_random, joint.graph.nodes))
    tagged = tag_sac_policy(joint, force_save_nodes=saved)
    return min_cut_rematerialization_partition(tagged, inputs, **more)


def _is_random(node: fx.Node) -> bool:
    """The library's trainer repeats no draw, and torch's way to do so fails beside DTensors."""
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _readers_of_mutated_inputs(joint: fx.GraphModule) -> set[fx.Node]:
    """The policy never repeats these, but knows them by in-place operators, which are gone here."""
    outputs = joint.graph.output_node().meta["desc"]
    mutated = [each.mutated_input for each in outputs if isinstance(each, InputMutationAOTOutput)]
    placeholders = joint.graph.find_nodes(op="placeholder")
    return {user for node in placeholders if node.meta["desc"] in mutated for user in node.users}
