"""A simulated accelerator, device type ``sim``, on which FSDP runs its real accelerator code.

Importing this package registers nothing. Call `build` once, then `install` in each rank process.
"""

from ._build import BuildError, build
from ._collectives import BACKEND
from ._install import install

__all__ = ["BACKEND", "BuildError", "build", "install"]
