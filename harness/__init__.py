"""The public names, for suites, adapters and vendors' own tests.

They load on first use, so that the installed plugin costs an unrelated pytest run no torch import.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fsdp_conformance.harness._public import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        # `from harness import report` also comes here first, and must go on to the submodule.
        from importlib.util import find_spec

        if (name.startswith("__") and name != "__all__") or find_spec(f"{__name__}.{name}"):
            raise AttributeError(name)
        try:
            return getattr(import_module(f"{__name__}._public"), name)
        except AttributeError:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}") from None
