"""`fsdp-conformance explain`: where the memory of a user's own model goes, and why."""
