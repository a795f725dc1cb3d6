"""Send a rank's log records to its standard error, where they survive a crash."""

from __future__ import annotations

import logging
import sys

import pytest

_PLUGIN = "logging-plugin"


class Logs:
    """Stands in for pytest's log capture, which visits each of torch's loggers six times a case."""

    def __init__(self, config: pytest.Config) -> None:
        self._plugins = config.pluginmanager
        self._capture = self._plugins.get_plugin(_PLUGIN)
        handler = logging.StreamHandler(sys.stderr)
        handler.setFormatter(logging.Formatter("%(levelname)s %(name)s: %(message)s"))
        logging.root.addHandler(handler)
        if level := getattr(self._capture, "log_level", None):
            logging.root.setLevel(level)

    def prepare(self, item: pytest.Item) -> None:
        """Turn pytest's capture on for a test that takes `caplog`, and off for any other."""
        wanted = "caplog" in getattr(item, "fixturenames", ())
        if self._capture and wanted != self._plugins.has_plugin(_PLUGIN):
            if wanted:
                self._plugins.register(self._capture, _PLUGIN)
            else:
                self._plugins.unregister(self._capture)
