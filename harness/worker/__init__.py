"""The code that runs in the fork server and in the ranks. Its entry point is `__main__`."""
