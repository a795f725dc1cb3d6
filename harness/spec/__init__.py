"""The words of the specification: clauses, levels, statuses and features of scenarios."""
