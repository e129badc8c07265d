"""The role that owns the data order, the optimiser and the run folder. Internal."""
