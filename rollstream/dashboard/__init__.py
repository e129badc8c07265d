"""The dashboard: a read-only view of a run folder. Its routes, but for `/metrics`, are internal."""
