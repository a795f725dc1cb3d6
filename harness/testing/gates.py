"""End a case that the library or the device cannot take."""

from __future__ import annotations

from fsdp_conformance.harness.adapter.capabilities import NEED_AN_ACCELERATOR, Capability
from fsdp_conformance.harness.signals import NotRun, Unsupported
from fsdp_conformance.harness.testing.rank_context import RankContext


class Gates(RankContext):
    def supports(self, *capabilities: Capability) -> bool:
        return all(each in self.adapter.capabilities for each in capabilities)

    def require(self, *capabilities: Capability) -> None:
        """End the case as `unsupported` or `not-run` unless it can use these capabilities."""
        self.observations.note_capabilities(capabilities)
        if missing := [each for each in capabilities if not self.supports(each)]:
            raise Unsupported(missing)
        if idle := sorted(NEED_AN_ACCELERATOR.intersection(capabilities)):
            self.require_accelerator(", ".join(idle))

    def require_accelerator(self, purpose: str) -> None:
        if not self.hardware.is_accelerator:
            raise NotRun(f"{purpose} needs an accelerator, and the device is {self.device.type}")

    def require_simulator(self, purpose: str) -> None:
        if self.hardware.race_checker() is None:
            raise NotRun(f"{purpose} needs the simulator, and the device is {self.device.type}")
