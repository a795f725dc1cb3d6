"""The explainer's work on the ranks, written as cases so that the pool runs and guards it."""

from __future__ import annotations

import copy
import os
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import Tensor, nn

from fsdp_conformance.harness.adapter.recipe import Options, Precision, Recipe, Strategy
from fsdp_conformance.harness.cli.explain import subject
from fsdp_conformance.harness.cli.explain.data import FOLDER, Request, Survey
from fsdp_conformance.harness.cli.explain.measuring import measure
from fsdp_conformance.harness.cli.explain.subject import Subject
from fsdp_conformance.harness.spec.clauses import world_size
from fsdp_conformance.harness.testing import optimizers
from fsdp_conformance.harness.testing.compare import assert_same_tensors
from fsdp_conformance.harness.testing.tolerance import SINGLE, magnitude, tolerances
from fsdp_conformance.harness.testing.world import World

_LOW = {"fp16": torch.float16, "bf16": torch.bfloat16, "true-bf16": torch.bfloat16}


@pytest.fixture
def folder() -> Path:
    return Path(os.environ[FOLDER])


@pytest.fixture
def asked(folder: Path) -> Request:
    return Request.load(folder / "request.json")


def _recipe(world: World, asked: Request, made: Subject) -> Recipe:
    low = _LOW.get(asked.precision)
    return world.recipe(
        lambda: made.model,
        made.units(asked, world),
        optimizer=getattr(optimizers, asked.optimizer),
        strategy=Strategy(asked.strategy),
        precision=Precision(low) if low else None,
    )


@world_size(1)
def test_survey(fsdp_world: World, asked: Request, folder: Path) -> None:
    subject.survey(asked, fsdp_world).save(folder / "survey.json")


@pytest.mark.parametrize("which", ["ddp", "library"])
def test_memory(fsdp_world: World, asked: Request, folder: Path, which: str) -> None:
    world = fsdp_world if which == "library" else fsdp_world.control()
    made, low = Subject.build(asked, world), _LOW.get(asked.precision)
    made.model.cpu()
    recipe, call = _recipe(world, asked, made), made.inputs(world.device, low)
    if Survey.load(folder / "survey.json").on_device:  # Moved again, now that bytes are counted.
        recipe = replace(recipe, model=lambda: made.model.to(world.device))
    autocast = nullcontext
    if which == "ddp":  # It has no mixed precision of its own.
        recipe = replace(recipe, units=(), options=Options())
        autocast = partial(torch.autocast, world.device.type, low, low is not None)  # type: ignore[assignment]
    usages = world.gather(measure(world, recipe, call, asked, autocast))
    if world.rank == 0:
        max(usages, key=lambda usage: usage.peak).save(folder / f"{which}.json")


def _mean_grads(
    world: World, made: Subject, device: torch.device, dtype: torch.dtype | None
) -> tuple[Tensor, dict[str, Tensor]]:
    """This rank's loss under the plain model, and the mean of all ranks' gradients."""
    plain = copy.deepcopy(made.model).to(device)
    for weight in plain.parameters() if dtype != torch.float64 else ():
        weight.data = weight.data.to(dtype)
    loss = made.inputs(device, dtype)(plain.double() if dtype == torch.float64 else plain)
    loss.backward()
    # All ranks have the one sample batch. Each weighs its loss by its number, from 1 up.
    mean = (world.size + 1) / 2
    grads = {
        name: torch.zeros(weight.shape) if weight.grad is None else weight.grad.cpu().mul_(mean)
        for name, weight in plain.named_parameters()
    }
    return loss.detach().cpu(), grads


def test_training(fsdp_world: World, asked: Request) -> None:
    """One step in evaluation mode, so that dropout cannot tell the models apart."""
    world, low = fsdp_world, _LOW.get(asked.precision)
    made = Subject.build(asked, world)
    made.model.eval()
    loss, expected = _mean_grads(world, made, torch.device("cpu"), torch.float64)
    baseline_loss, baseline = _mean_grads(world, made, world.device, low)
    eps = max(SINGLE, *(torch.finfo(each.dtype).eps for each in baseline.values()))
    floor = 0.01 * max(map(magnitude, expected.values()))
    scales = {name: max(magnitude(grad), floor) for name, grad in expected.items()}
    expected["the loss"], baseline["the loss"], scales["the loss"] = (
        loss,
        baseline_loss,
        magnitude(loss),
    )
    allowed = tolerances(expected, baseline, scales, eps)
    del baseline
    masters = {
        n: nn.Parameter(p.detach().to("cpu", copy=True)) for n, p in made.model.named_parameters()
    }
    frozen = {name for name, each in made.model.named_parameters() if not each.requires_grad}
    recipe = _recipe(world, asked, made)

    sharded = world.shard(recipe)
    sharded.train(False)
    loss = made.inputs(world.device, low)(sharded.forward)
    sharded.backward((world.rank + 1) * loss)

    grads = sharded.full_grads()
    actual = {name: grads.get(name, torch.zeros(each.shape)) for name, each in masters.items()}
    assert_same_tensors(actual | {"the loss": loss}, expected, "wrong gradients", allowed)
    del expected
    sharded.step()
    state = sharded.full_state()
    for name, master in masters.items():
        master.grad = actual[name] if actual[name].any() else None
        recipe.optimizer([master]).step()
        rounding = {name: 8 * torch.finfo(master.dtype).eps * max(magnitude(master), 0.25)}
        if master.grad is not None or name in frozen:
            assert_same_tensors({name: state[name]}, {name: master}, "wrong step", rounding)
