"""Why a sharded model may take as much memory as DDP, and what to change."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from fsdp_conformance.harness.cli.explain.data import Request, Survey, Usage, in_bytes

_SMALL = 1_000_000


@dataclass(frozen=True)
class Cause:
    name: str
    finding: str
    change: str


def _wrap_blocks(survey: Survey) -> str:
    if not survey.blocks:
        return "Split the model into modules that can be units."
    blocks = ", ".join(
        f"{name} ({count} × {in_bytes(size)})" for name, count, size in survey.blocks
    )
    return f"The model's blocks are {blocks}. Try --wrap-class={survey.blocks[0][0]}."


def policy_cause(request: Request, survey: Survey) -> Cause | None:
    """A policy that misses. It needs no measurement, so it can be said at once."""
    if missing := [name for name in request.wrap_classes if name not in survey.classes]:
        finding = f"The model has no module of class {', '.join(missing)}."
    elif (request.wrap_size or request.wrap_classes) and not survey.units:
        finding = "The wrap policy chooses no module that has parameters."
    else:
        return None
    if not survey.units:
        finding += f" So all its {in_bytes(survey.nbytes)} are one unit, and are gathered at once."
    return Cause("policy-matches-nothing", finding, _wrap_blocks(survey))


def causes(request: Request, survey: Survey, usage: Usage, ddp: Usage) -> Iterator[Cause]:
    """Those that apply, a policy that misses first."""
    ranks, gathered = request.world_size, in_bytes(usage.gathered)
    divisible = ddp.parameters + ddp.gradients + ddp.optimizer
    if policy := policy_cause(request, survey):
        yield policy
    if request.strategy == "none":
        finding = f"Each rank holds all {in_bytes(divisible)} of parameters, gradients and state."
        yield Cause("no-sharding", finding, "Use --strategy=full.")
    elif not survey.units and not policy:
        finding = f"Only the root is a unit, so {gathered} are gathered at once."
        yield Cause("only-root", finding, _wrap_blocks(survey))
    if request.strategy == "grad-op" and survey.units:
        finding = f"Units are not resharded after forward, so {gathered} stay gathered."
        yield Cause("no-resharding", finding, "Use --strategy=full, at one more gather a unit.")
    if request.no_sync and request.strategy != "none" and ranks > 1:
        yield Cause(
            "no-sync",
            f"Under no_sync each rank keeps {in_bytes(usage.accumulated)} of whole gradients.",
            f"Accumulate without no_sync: they stay sharded, at {in_bytes(ddp.gradients / ranks)}.",
        )
    if usage.activations > divisible:
        yield Cause(
            "activations",
            f"Activations take {in_bytes(usage.activations)}, and sharding can divide only the "
            f"{in_bytes(divisible)} of parameters, gradients and state.",
            "Use activation checkpointing, or a smaller batch.",
        )
    elif divisible < _SMALL:
        finding = f"There are only {in_bytes(divisible)} to divide."
        yield Cause("small-model", finding, "Use DDP: sharding cannot help a model this small.")
    if ranks <= 2:
        finding = f"On {ranks} rank{'s' * (ranks > 1)} each keeps {in_bytes(divisible / ranks)}"
        finding += f" of the {in_bytes(divisible)} that can be divided."
        yield Cause("few-ranks", finding, "Use more ranks; the projection shows what they save.")
    if not ddp.optimizer:
        yield Cause(
            "stateless-optimizer",
            f"The optimizer has no state, so there are only {in_bytes(divisible)} to divide.",
            "Nothing to mend: with Adam's state there would be twice as much to save.",
        )
    if survey.on_device:
        yield Cause(
            "moved-before-wrapping",
            f"The model is on the device before it is sharded, so start-up peaks at "
            f"{in_bytes(usage.start_up)}, for {in_bytes(usage.parameters)} of shards.",
            "Build it on the CPU or the meta device, and let the library move it.",
        )
    if request.precision == "true-bf16" and survey.dtype != "bfloat16":
        stored = usage.parameters + usage.gradients + usage.optimizer
        yield Cause(
            "stored-in-fp32",
            f"True bf16 was asked for, but the weights are stored in {survey.dtype}: with "
            f"gradients and state, {in_bytes(stored)} a rank, twice what bf16 takes.",
            "Build the model in bfloat16. A precision setting casts only what is gathered.",
        )
    if usage.reserved > 1.25 * max(usage.peak, usage.start_up):
        yield Cause(
            "reserved",
            f"The allocator has reserved {in_bytes(usage.reserved)}, which is what nvidia-smi "
            f"shows, but at most {in_bytes(usage.peak)} are allocated.",
            "Compare max_memory_allocated, and not reserved memory.",
        )
