"""What the processes say to each other, in a module for each peer of pytest."""
