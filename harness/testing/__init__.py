"""What a test is written with: the world, the reference, the tolerance and the comparison."""
