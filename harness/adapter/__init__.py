"""The interface between the suite and a sharding library."""
