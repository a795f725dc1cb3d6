"""Cases whose examples are drawn in pytest's process, and played on the ranks."""
