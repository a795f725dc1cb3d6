"""The checkout's pytest set-up. The plugin itself loads through its entry point."""

import pytest


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config.option, "fsdp_impl"):
        raise pytest.UsageError("fsdp-conformance is not installed here: run `pip install -e .`")
