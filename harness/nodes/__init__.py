"""Runs under torchrun: the first node drives pytest, and all supply ranks."""
