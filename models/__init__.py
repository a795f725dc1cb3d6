"""Plain modules and their data. They know no FSDP.

Each model has `batch(generator)`, which draws the arguments of one forward on the CPU.
"""

from fsdp_conformance.models.dense import (
    Bundled,
    Dense,
    Hollow,
    Nested,
    Parameterless,
    SingleLinear,
    WithExtras,
)
from fsdp_conformance.models.integers import SmallIntegers
from fsdp_conformance.models.resnet import ResNet, narrow_resnet, resnet50

__all__ = [
    "Bundled",
    "Dense",
    "Hollow",
    "Nested",
    "Parameterless",
    "ResNet",
    "SingleLinear",
    "SmallIntegers",
    "WithExtras",
    "narrow_resnet",
    "resnet50",
]
