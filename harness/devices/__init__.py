"""The `Device` protocol and its implementations: every call into torch that differs by device."""
