"""The code that runs in the template and in the ranks. Its entry point is `__main__`."""
