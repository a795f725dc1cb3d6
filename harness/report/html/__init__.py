"""The report as one page that needs no other file."""
