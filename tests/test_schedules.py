"""The exact collectives of torch's libraries. The clauses bound bytes; these pin the schedule."""

import sys
from dataclasses import replace
from unittest import mock

import torch

from fsdp_conformance.harness import Strategy, TestCase, record_collectives
from fsdp_conformance.harness.adapter.loading import load_adapter
from fsdp_conformance.harness.devices.registry import device_for
from fsdp_conformance.harness.probes.streams import delays
from fsdp_conformance.models.stack import Stack


class TestSchedules(TestCase):
    world_size = 2

    def shard(self, impl, **options):
        world = replace(self.world, adapter=load_adapter(impl))
        return world.shard(world.recipe(lambda: Stack(3, 5), Stack.units(3), **options))

    def schedule(self, impl, **options):
        """The second step's, for three layers of 30 elements, of which the root has the first."""
        model = self.shard(impl, **options)
        for _ in range(2):
            with record_collectives() as forward:
                loss = model.forward(torch.ones(5, device=self.device)).sum()
            with record_collectives() as backward:
                model.backward(loss)
                model.step()
        model.close()
        passes = (", ".join(f"{c.op} {c.numel}" for c in wire) for wire in (forward, backward))
        return "\n".join(passes).replace("all_", "").replace("reduce_", "") + "\n"

    def test_fsdp1(self):
        self.assertExpectedInline(
            self.schedule("torch"),
            """\
gather 30, gather 30, gather 30
gather 30, gather 30, scatter 30, scatter 30, scatter 30
""",
        )

    def test_fsdp1_orig_params(self):
        self.assertExpectedInline(
            self.schedule("torch-orig-params"),
            """\
gather 34, gather 34, gather 34
gather 34, gather 34, scatter 34, scatter 34, scatter 34
""",
        )

    def test_fsdp1_grad_op(self):
        self.assertExpectedInline(
            self.schedule("torch", strategy=Strategy.GRAD_OP),
            """\
gather 30, gather 30, gather 30
scatter 30, scatter 30, scatter 30
""",
        )

    def test_fsdp2(self):
        self.assertExpectedInline(
            self.schedule("torch-fsdp2"),
            """\
gather 36, gather 36, gather 36
gather 36, gather 36, scatter 36, scatter 36, scatter 36
""",
        )

    def test_fsdp2_grad_op(self):
        self.assertExpectedInline(
            self.schedule("torch-fsdp2", strategy=Strategy.GRAD_OP),
            """\
gather 36, gather 36, gather 36
scatter 36, scatter 36, scatter 36
""",
        )

    def test_delays_reach_compute_collectives_and_frees(self):
        """What takes the race checker's place on GPUs."""
        callers = set()

        def note(device, cycles):
            caller = sys._getframe(1).f_back  # Autograd calls from a thread without frames.
            callers.add(caller.f_code.co_name if caller else "backward")

        model = self.shard("torch")
        hardware = type(device_for(self.device))
        with mock.patch.object(hardware, "delay", note), delays(self.device, seed=0):
            for _ in range(5):
                model.backward(model.forward(torch.ones(5, device=self.device)).sum())
        model.close()
        assert callers >= {"inner", "backward", "tell", "delayed_resize"}
