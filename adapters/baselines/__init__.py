"""Reports of the built-in adapters, for `--fsdp-baseline` and the commands that read reports."""
