"""Ways to observe a library without asking it."""
