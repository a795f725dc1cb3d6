"""pytest's side of the ranks: start them, watch them, and say how a case ended."""
