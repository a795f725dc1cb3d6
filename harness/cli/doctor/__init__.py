"""`fsdp-conformance doctor`: check the machine and an adapter, and say what to fix."""
