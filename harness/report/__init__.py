"""From the cases' records to a verdict, on the terminal and in a file."""
