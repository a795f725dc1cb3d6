"""A simulated accelerator, device type ``sim``, on which FSDP runs its real accelerator code.

Importing this package registers nothing. Call `build` once, then `install` in each rank process.
"""

from ._as_cuda import stand_in_for_cuda
from ._build import BuildError, build, find_compiler
from ._collectives import BACKEND
from ._install import has_caching_allocator, install
from ._races import Operation, RaceCheck, check_races

__all__ = [
    "BACKEND",
    "BuildError",
    "Operation",
    "RaceCheck",
    "build",
    "check_races",
    "find_compiler",
    "has_caching_allocator",
    "install",
    "stand_in_for_cuda",
]
