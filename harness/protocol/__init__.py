"""What the processes of a run agree on: messages, files, and where the ranks run."""
