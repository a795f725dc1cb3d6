"""A hazard is what a hard clause looks like in a scenario, so that a search can steer around it.

It is avoided only for a library with a known deviation from its clause. Where libraries fail one
clause for different reasons, a hazard names one of its cases instead.
"""

from __future__ import annotations

from fsdp_conformance.harness import Conditions
from fsdp_conformance.suites.scenarios import language as say
from fsdp_conformance.suites.scenarios.course import Course
from fsdp_conformance.suites.scenarios.hazards_of_set_ups import SET_UPS
from fsdp_conformance.suites.scenarios.hazards_of_steps import STEPS, Moment


def avoided(conditions: Conditions) -> list[str]:
    return sorted(filter(conditions.deviates, {*SET_UPS, *STEPS}))


def clear_set_up(scenario: say.Scenario, conditions: Conditions) -> say.Scenario:
    for name, clear in SET_UPS.items():
        if conditions.deviates(name):
            scenario = clear(scenario, conditions.world_size)
    return scenario


def meets(
    scenario: say.Scenario, course: Course, action: say.Action, conditions: Conditions
) -> bool:
    moment = Moment(scenario, course, action, conditions.world_size)
    return any(met(moment) and conditions.deviates(name) for name, met in STEPS.items())
