"""The right answer, the tolerance around it, and the comparison."""
